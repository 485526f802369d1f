"""The grid ops: from `grid_thw` to positions, offsets, window order and interpolation taps."""

import torch
from torch import Tensor

from vitops.kernels import grid as kernels
from vitops.meta import grid as meta
from vitops.meta.checks import check_positive
from vitops.ops.library import define

_GRID = "Tensor grid_thw, SymInt num_patches, int merge_size"


def _checked(grid_thw: Tensor, num_patches: int, merge_size: int) -> Tensor:
    meta.check_grid_values(grid_thw, num_patches, merge_size)
    return grid_thw.new_empty(grid_thw.shape, dtype=torch.int64).copy_(grid_thw)


def _fake_checked(grid_thw: Tensor, num_patches: int, merge_size: int) -> Tensor:
    meta.check_grid(grid_thw, num_patches, merge_size)
    return grid_thw.new_empty(grid_thw.shape, dtype=torch.int64)


define(f"grid_checked({_GRID}) -> Tensor", run=_checked, fake=_fake_checked)


def _positions(grid_thw: Tensor, num_patches: int, merge_size: int) -> Tensor:
    return kernels.positions(_checked(grid_thw, num_patches, merge_size), num_patches, merge_size)


def _fake_positions(grid_thw: Tensor, num_patches: int, merge_size: int) -> Tensor:
    return _fake_checked(grid_thw, num_patches, merge_size).new_empty((num_patches, 3))


define(f"grid_positions({_GRID}) -> Tensor", run=_positions, fake=_fake_positions)


def _cu_seqlens(grid_thw: Tensor, num_patches: int, merge_size: int, per_frame: bool = True) -> Tensor:
    grid = _checked(grid_thw, num_patches, merge_size)
    return kernels.frame_offsets(grid, num_patches, merge_size) if per_frame else kernels.image_offsets(grid)


def _fake_cu_seqlens(grid_thw: Tensor, num_patches: int, merge_size: int, per_frame: bool = True) -> Tensor:
    meta.check_grid(grid_thw, num_patches, merge_size)
    if per_frame:
        return meta.padded_offsets(grid_thw, num_patches, merge_size)
    return grid_thw.new_empty(grid_thw.shape[0] + 1, dtype=torch.int32)


define(f"grid_cu_seqlens({_GRID}, bool per_frame=True) -> Tensor", run=_cu_seqlens, fake=_fake_cu_seqlens)


def _windows(grid_thw: Tensor, num_patches: int, merge_size: int, window_size: int) -> tuple[Tensor, Tensor]:
    check_positive("window_size", window_size)
    return kernels.windows(_checked(grid_thw, num_patches, merge_size), num_patches, merge_size, window_size)


def _fake_windows(grid_thw: Tensor, num_patches: int, merge_size: int, window_size: int) -> tuple[Tensor, Tensor]:
    check_positive("window_size", window_size)
    order = _fake_checked(grid_thw, num_patches, merge_size).new_empty(num_patches // merge_size**2)
    return order, meta.padded_offsets(grid_thw, num_patches, merge_size)


define(f"grid_windows({_GRID}, int window_size) -> (Tensor order, Tensor cu_seqlens)", run=_windows, fake=_fake_windows)


def _interpolation(
    grid_thw: Tensor, num_patches: int, merge_size: int, table_size: int, mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    meta.check_interpolation(table_size, mode)
    grid = _checked(grid_thw, num_patches, merge_size)
    return kernels.interpolation(grid, num_patches, merge_size, table_size, mode, align_corners)


def _fake_interpolation(
    grid_thw: Tensor, num_patches: int, merge_size: int, table_size: int, mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    meta.check_interpolation(table_size, mode)
    indices = _fake_checked(grid_thw, num_patches, merge_size).new_empty((num_patches, meta.TAPS_PER_AXIS[mode] ** 2))
    return indices, indices.new_empty(indices.shape, dtype=torch.float32)


define(
    f"grid_interpolation({_GRID}, int table_size, str mode, bool align_corners) -> (Tensor indices, Tensor weights)",
    run=_interpolation,
    fake=_fake_interpolation,
)
