"""Arguments and outputs of the grid ops.

`grid_thw` is `[N, 3]`: the frames, rows and columns of patches of each image or video. Output sizes come
from the patch count, never from the grid's values.
"""

import torch
from torch import Tensor

from vitops._internals import torch as internals
from vitops.meta.checks import check_index, check_positive

TAPS_PER_AXIS = {"bilinear": 2, "bicubic": 4}
_MAX_PATCHES = 2**31 - 1  # offsets are int32
_MAX_SIDE = 2**15  # of a merged token or a position table, so that its square is below that


def check_grid(grid_thw: Tensor, num_patches: int, merge_size: int) -> None:
    check_index("grid_thw", grid_thw)
    if grid_thw.dim() != 2 or grid_thw.shape[1] != 3:
        raise ValueError(f"grid_thw must be [images, 3], got shape {list(grid_thw.shape)}")
    check_positive("merge_size", merge_size, _MAX_SIDE)
    # A symbolic count is checked when the op runs. A guard on it would narrow an export's range.
    if isinstance(num_patches, int) and not 0 <= num_patches <= _MAX_PATCHES:
        raise ValueError(f"num_patches, the total of grid_thw, must be from 0 to {_MAX_PATCHES}, got {num_patches}")


def check_grid_values(grid_thw: Tensor, num_patches: int, merge_size: int) -> None:
    """For real tensors. On a GPU the grid is not read back: a bad one fails a device-side assertion."""
    check_grid(grid_thw, num_patches, merge_size)
    if grid_thw.is_cuda:
        assert_grid_on_device(grid_thw, num_patches, merge_size)
        return
    total = 0
    for index, (frames, rows, columns) in enumerate(grid_thw.tolist()):
        found = f"got {[frames, rows, columns]} in row {index}"
        if min(frames, rows, columns) < 1:
            raise ValueError(f"grid_thw must hold positive sizes, {found}")
        if rows % merge_size or columns % merge_size:
            raise ValueError(
                f"grid_thw's heights and widths must be multiples of the merge size, {merge_size}, {found}"
            )
        total += frames * rows * columns
    if total != num_patches:
        raise ValueError(f"grid_thw must add up to the {num_patches} patches given, got {total}")


def assert_grid_on_device(grid_thw: Tensor, num_patches: int, merge_size: int) -> None:
    # In float64 a huge product cannot wrap around to the right total.
    adds_up = grid_thw.double().prod(1).sum() == num_patches
    valid = adds_up & (grid_thw > 0).all() & (grid_thw[:, 1:] % merge_size == 0).all()
    internals.assert_on_device(
        valid, "grid_thw must be positive, divisible by the merge size, and add up to the patches given"
    )


def check_windows(window_size: int) -> None:
    check_positive("window_size", window_size)


def check_interpolation(table_size: int, mode: str) -> None:
    check_positive("table_size", table_size, _MAX_SIDE)
    if mode not in TAPS_PER_AXIS:
        raise ValueError(f"mode must be one of {', '.join(TAPS_PER_AXIS)}, got {mode!r}")


def most_offsets(num_patches: int, merge_size: int) -> int:
    """Room for the most segments possible: one for each merged token."""
    return num_patches // merge_size**2 + 1


def _padded_offsets(grid_thw: Tensor, num_patches: int, merge_size: int) -> Tensor:
    return grid_thw.new_empty(most_offsets(num_patches, merge_size), dtype=torch.int32)


# The fakes: each checks its op's arguments, and gives its outputs uninitialised.


def checked_output(grid_thw: Tensor, num_patches: int, merge_size: int) -> Tensor:
    check_grid(grid_thw, num_patches, merge_size)
    return grid_thw.new_empty(grid_thw.shape, dtype=torch.int64)


def positions_output(grid_thw: Tensor, num_patches: int, merge_size: int) -> Tensor:
    return checked_output(grid_thw, num_patches, merge_size).new_empty((num_patches, 3))


def cu_seqlens_output(grid_thw: Tensor, num_patches: int, merge_size: int, per_frame: bool = True) -> Tensor:
    check_grid(grid_thw, num_patches, merge_size)
    if per_frame:
        return _padded_offsets(grid_thw, num_patches, merge_size)
    return grid_thw.new_empty(grid_thw.shape[0] + 1, dtype=torch.int32)


def windows_outputs(grid_thw: Tensor, num_patches: int, merge_size: int, window_size: int) -> tuple[Tensor, Tensor]:
    check_windows(window_size)
    order = checked_output(grid_thw, num_patches, merge_size).new_empty(num_patches // merge_size**2)
    return order, _padded_offsets(grid_thw, num_patches, merge_size)


def interpolation_outputs(
    grid_thw: Tensor, num_patches: int, merge_size: int, table_size: int, mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    check_interpolation(table_size, mode)
    indices = checked_output(grid_thw, num_patches, merge_size).new_empty((num_patches, TAPS_PER_AXIS[mode] ** 2))
    return indices, indices.new_empty(indices.shape, dtype=torch.float32)
