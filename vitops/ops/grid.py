"""The grid ops: from `grid_thw` to positions, offsets, window order and interpolation taps."""

from torch import Tensor

from vitops.kernels import grid as kernels
from vitops.meta import grid as meta
from vitops.ops.library import define

_GRID = "Tensor grid_thw, SymInt num_patches, int merge_size"


def _checked(grid_thw: Tensor, num_patches: int, merge_size: int) -> Tensor:
    meta.check_grid_values(grid_thw, num_patches, merge_size)
    return meta.checked_output(grid_thw, num_patches, merge_size).copy_(grid_thw)


define(f"grid_checked({_GRID}) -> Tensor", run=_checked, fake=meta.checked_output)


def _positions(grid_thw: Tensor, num_patches: int, merge_size: int) -> Tensor:
    return kernels.positions(_checked(grid_thw, num_patches, merge_size), num_patches, merge_size)


define(f"grid_positions({_GRID}) -> Tensor", run=_positions, fake=meta.positions_output)


def _cu_seqlens(grid_thw: Tensor, num_patches: int, merge_size: int, per_frame: bool = True) -> Tensor:
    return kernels.offsets(_checked(grid_thw, num_patches, merge_size), num_patches, merge_size, per_frame)


define(f"grid_cu_seqlens({_GRID}, bool per_frame=True) -> Tensor", run=_cu_seqlens, fake=meta.cu_seqlens_output)


def _windows(grid_thw: Tensor, num_patches: int, merge_size: int, window_size: int) -> tuple[Tensor, Tensor]:
    meta.check_windows(window_size)
    return kernels.windows(_checked(grid_thw, num_patches, merge_size), num_patches, merge_size, window_size)


define(
    f"grid_windows({_GRID}, int window_size) -> (Tensor order, Tensor cu_seqlens)",
    run=_windows,
    fake=meta.windows_outputs,
)


def _interpolation(
    grid_thw: Tensor, num_patches: int, merge_size: int, table_size: int, mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    meta.check_interpolation(table_size, mode)
    grid = _checked(grid_thw, num_patches, merge_size)
    return kernels.interpolation(grid, num_patches, merge_size, table_size, mode, align_corners)


define(
    f"grid_interpolation({_GRID}, int table_size, str mode, bool align_corners) -> (Tensor indices, Tensor weights)",
    run=_interpolation,
    fake=meta.interpolation_outputs,
)
