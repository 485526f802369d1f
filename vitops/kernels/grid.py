"""Grid bookkeeping in plain PyTorch, on any device, with no host sync. The grid is int64 and checked.

Patches come image by image and frame by frame. Within a frame, each square of `merge_size` patches a side
(a merged token) is contiguous, and the squares run row by row.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops.meta.grid import TAPS_PER_AXIS, most_offsets

_CUBIC_SHARPNESS = -0.75  # as in F.interpolate


def volumes(grid: Tensor) -> Tensor:
    return grid[:, 0] * grid[:, 1] * grid[:, 2]


def _starts(counts: Tensor) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))


def _locate(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each of `total` items, dealt out `counts` to an image: its image, and its index there."""
    # Not by `searchsorted`, which ONNX lacks. Counts are positive, so no start repeats.
    starts, index = _starts(counts), torch.arange(total, device=counts.device)
    marks = counts.new_zeros(total + 1).scatter(0, starts.clamp(0, total), torch.ones_like(starts))
    image = marks.cumsum(0)[:total] - 1
    return image, index - starts[image]


def _coordinates(grid: Tensor, num_patches: int, merge_size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The image, frame, row and column of each patch."""
    image, index = _locate(volumes(grid), num_patches)
    _, height, width = grid[image].unbind(1)
    in_frame = index % (height * width)
    square, in_square = in_frame // merge_size**2, in_frame % merge_size**2
    squares_across = width // merge_size
    row = square // squares_across * merge_size + in_square // merge_size
    column = square % squares_across * merge_size + in_square % merge_size
    return image, index // (height * width), row, column


def positions(grid: Tensor, num_patches: int, merge_size: int) -> Tensor:
    return torch.stack(_coordinates(grid, num_patches, merge_size)[1:], dim=1)


def offsets(grid: Tensor, num_patches: int, merge_size: int, per_frame: bool = True) -> Tensor:
    if not per_frame:
        return _starts(volumes(grid)).int()
    # Frames past the last belong to one more image, whose frames are empty.
    image, frame = _locate(grid[:, 0], most_offsets(num_patches, merge_size))
    frame_size = F.pad(grid[:, 1] * grid[:, 2], (0, 1))
    return (_starts(volumes(grid))[image] + frame * frame_size[image]).int()


def windows(grid: Tensor, num_patches: int, merge_size: int, window_size: int) -> tuple[Tensor, Tensor]:
    """Merged tokens in window order, and the windows' offsets in patches."""
    unit = merge_size**2
    grid = torch.cat([grid[:, :1], grid[:, 1:] // merge_size], dim=1)
    image, frame, row, column = _coordinates(grid, num_patches // unit, 1)
    _, height, width = grid[image].unbind(1)
    top, left = row - row % window_size, column - column % window_size
    # Windows at the bottom and right edges are cut short.
    rows, columns = (height - top).clamp(max=window_size), (width - left).clamp(max=window_size)
    window_start = _starts(volumes(grid))[image] + (frame * height + top) * width + left * rows
    place = window_start + (row - top) * columns + column - left
    index = torch.arange(place.shape[0], device=grid.device)
    order = torch.zeros_like(place).scatter(0, place, index)

    # A window's first token writes its start. The others fill the slots after the last, so none is written twice.
    opens = (place == window_start)[order]
    opened = opens.long().cumsum(0)
    slots = torch.where(opens, opened - 1, index - opened + opens.long().sum())
    ends = grid.new_zeros(most_offsets(num_patches, merge_size)) + num_patches
    return order, ends.scatter(0, slots, torch.where(opens, index * unit, ends[index])).int()


def interpolation(
    grid: Tensor, num_patches: int, merge_size: int, table_size: int, mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Rows of a square position table, and their weights, that resample it to each image."""
    image, _, row, column = _coordinates(grid, num_patches, merge_size)
    place, size = torch.stack([row, column]), grid[image, 1:].T
    # A patch's place in the table is a ratio of integers. Only what is left over from it becomes a float, so
    # the rows that are read do not depend on how a runtime rounds.
    if align_corners:
        numerator, denominator = place * (table_size - 1), (size - 1).clamp(min=1)
    else:
        numerator, denominator = (2 * place + 1) * table_size - size, 2 * size
    whole = (numerator + denominator) // denominator - 1  # Runtimes disagree on how a negative quotient rounds.
    rest = (numerator - whole * denominator).float() / denominator
    count = TAPS_PER_AXIS[mode]
    steps = torch.arange(1 - count // 2, 1 + count // 2, device=grid.device)
    taps, distance = whole.unsqueeze(2) + steps, (rest.unsqueeze(2) - steps).abs()
    row_weights, column_weights = 1 - distance if mode == "bilinear" else _cubic(distance)
    row_taps, column_taps = taps.clamp(0, table_size - 1)
    indices = row_taps.unsqueeze(2) * table_size + column_taps.unsqueeze(1)
    weights = row_weights.unsqueeze(2) * column_weights.unsqueeze(1)
    return indices.flatten(1).contiguous(), weights.flatten(1).contiguous()


def _cubic(distance: Tensor) -> Tensor:
    """Keys' cubic convolution kernel, for distances up to 2."""
    inner = (distance - 1) * ((_CUBIC_SHARPNESS + 2) * distance**2 - distance - 1)
    outer = _CUBIC_SHARPNESS * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance <= 1, inner, outer)
