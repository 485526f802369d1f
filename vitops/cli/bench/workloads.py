"""Inputs as a tower makes them: the segments of real image sizes, and q, k and v as views of one tensor."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

import vitops

NAMES = ("windows", "page", "mixed", "video")
TRAINED = "trained tiles"  # granite-docling's own weights, which only `make bench-int8` loads
TILES = "tiles"  # granite-docling's tower, in place of Qwen's
LONG_VIDEO = "long video"  # Its count of patches sets its length, and not the size of its frames.

Grid = tuple[int, int, int]  # frames, rows and columns of patches

_PAGE = (1, 102, 78)  # a letter page at 130 dpi, in patches of 14 pixels
_MERGE, _WINDOW = 2, 8  # Qwen2.5-VL's, in patches a side

GPU_GRIDS: dict[str, list[Grid]] = {
    "windows": [_PAGE] * 4,
    "page": [_PAGE],
    "mixed": [(1, 34, 46), (1, 78, 52), (1, 18, 18), (1, 52, 92), (1, 36, 36), (1, 26, 70), (1, 64, 48), (1, 12, 30)],
    "video": [(4, 36, 64)],
}
# Smaller, so that the slowest peer ends in seconds on one core.
_CPU_GRIDS: dict[str, list[Grid]] = {
    "windows": [_PAGE],
    "page": [(1, 58, 44)],
    "mixed": [(1, 26, 46), (1, 36, 28), (1, 26, 42)],
    "video": [(3, 26, 40)],
}
_FIXED_GRIDS: dict[str, list[Grid]] = {
    "16 tokens": [(1, 4, 4)],
    "4,000 tokens": [(1, 80, 50)],
    "40,000 tokens": [(1, 250, 160)],
}


@dataclass(frozen=True)
class Pack:
    qkv: Tensor  # [T, 3, H, D]
    lengths: tuple[int, ...]
    offsets: Tensor  # int32, on the device
    cos: Tensor
    sin: Tensor


def scaled(grids: list[Grid], patches: int | None) -> list[Grid]:
    """`grids`, with their sides scaled alike to make about `patches` in all."""
    if patches is None:
        return grids
    factor = (patches / sum(frames * rows * columns for frames, rows, columns in grids)) ** 0.5

    def side(size: int) -> int:
        return max(round(size * factor / _MERGE), 1) * _MERGE

    return [(frames, side(rows), side(columns)) for frames, rows, columns in grids]


def long_video(patches: int | None) -> list[Grid]:
    return [(max(round((patches or 40_000) / 32**2), 1), 32, 32)]


def pack(name: str, heads: int, head_size: int, dtype: torch.dtype, device: torch.device, patches: int | None) -> Pack:
    grids = scaled(_FIXED_GRIDS.get(name) or (_CPU_GRIDS if device.type == "cpu" else GPU_GRIDS)[name], patches)
    lengths = tuple(length for grid in grids for length in lengths_of(grid, windowed=name == "windows"))
    generator = torch.Generator(device).manual_seed(0)
    qkv = torch.randn(sum(lengths), 3, heads, head_size, generator=generator, dtype=dtype, device=device)
    positions = torch.ops.vitops.grid_positions(torch.tensor(grids), len(qkv), _MERGE)[:, 1:]
    cos, sin = vitops.axial_tables(positions.to(device), max(head_size, 4))
    return Pack(qkv, lengths, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device), cos, sin)


def lengths_of(grid: Grid, windowed: bool) -> list[int]:
    frames, rows, columns = grid
    if not windowed:
        return [rows * columns] * frames
    heights, widths = ([min(_WINDOW, size - start) for start in range(0, size, _WINDOW)] for size in (rows, columns))
    return [height * width for height in heights for width in widths] * frames
