"""Towers that take `grid_thw`, and work out more from it than `Grid` knows. In a trace, we do that for them."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.integrations.arguments import Arguments
from vitops.integrations.transformers.layouts.layout import (
    Image,
    Images,
    Pass,
    Size,
    StockBookkeeping,
    image_of,
    patch_shape,
    rows_of,
    starts,
)
from vitops.integrations.transformers.miniature import noise_for

ops = torch.ops.vitops


@dataclass(frozen=True)
class StockGrid(StockBookkeeping):
    names: ClassVar[tuple[str, ...]] = ("grid_thw",)
    dynamic_dims: ClassVar[tuple[tuple[int, ...], ...]] = ((0,), (0,))
    takes_video: bool = True

    def merge_size(self, tower: Any) -> int:
        return tower.config.spatial_merge_size  # type: ignore[no-any-return]

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        merge = self.merge_size(tower)
        rows = [(frames, height * merge, width * merge) for frames, height, width in sizes]
        if not self.takes_video:
            rows = [(1, height, width) for frames, height, width in rows for _ in range(frames)]
        pixels = noise_for(tower, (sum(map(math.prod, rows)), math.prod(patch_shape(tower))))
        return pixels, torch.tensor(rows, device=pixels.device)

    def images(self, tower: Any, pixels: Tensor, keywords: Arguments, patch_shape: tuple[int, ...]) -> Images | None:
        grid = rows_of(keywords.get(self.names[0]), 3)
        if grid is None or pixels.dim() < 2:
            return None
        patches = max(pixels.shape[1:].numel() // math.prod(patch_shape), 1)  # A row of pixels may be a merged token.
        return Images(pixels, 0, [Image(frames, h * w, h * w * patches) for frames, h, w in grid])

    def grid(self, call: Pass, merge_size: int | None = None) -> tuple[Tensor, int, int]:
        """The first three arguments of every grid op."""
        grid = call.keywords[self.names[0]].to(call.pixels.device)
        return grid, call.pixels.shape[0], merge_size or self.merge_size(call.tower)


def taps_of(grid: tuple[Any, ...], table: Any) -> Arguments:
    how = table.num_grid_per_side, table.interpolation_mode, table.interpolation_align_corners
    indices, weights = ops.grid_interpolation(*grid, *how)
    return {"interp_indices": indices, "interp_weights": weights}


def output_size(count: Tensor) -> Any:
    """The size of an output that does not follow from the inputs' shapes. Only the last few ops depend on it."""
    size = count.item()
    torch._check(size >= 1)
    return size


@dataclass(frozen=True)
class ClassTokens(StockGrid):
    """The pixels and the grid count merged tokens, and each image gains a class token."""

    names: ClassVar[tuple[str, ...]] = ("image_grid_thw",)

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        side = self.merge_size(tower) * tower.config.patch_size
        pixels = noise_for(tower, (sum(map(math.prod, sizes)), side, side, tower.config.num_channels))
        return pixels, torch.tensor(sizes, device=pixels.device)

    def bookkeeping(self, call: Pass) -> list[Arguments]:
        tokens, count, merge = self.grid(call)
        grid = torch.cat([tokens[:, :1], tokens[:, 1:] * merge], dim=1), count * merge**2, merge
        indices, weights = ops.grid_interpolation(*grid, call.tower.embeddings.grid_size, "bilinear", False)
        return [
            {"position_ids": ops.grid_positions(*grid)[:, 1:]},
            {"interp_indices": indices, "interp_weights": weights},
        ]


@dataclass(frozen=True)
class PooledClips(StockGrid):
    """Patches come row by row. Attention spans a clip, and the output is the mean of its frames."""

    def merge_size(self, tower: Any) -> int:
        return math.lcm(*tower.merge_kernel_size)

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        pixels, grid = super().inputs(tower, sizes)
        return pixels.unflatten(1, patch_shape(tower)), grid

    def bookkeeping(self, call: Pass) -> list[Arguments]:
        grid, table = self.grid(call, 1), call.tower.patch_embed.pos_emb
        positions, (down, across) = ops.grid_positions(*grid), call.tower.merge_kernel_size
        assert_on_device(
            ((grid[0][:, 1] % down == 0) & (grid[0][:, 2] % across == 0)).all(),
            "grid_thw must hold whole merged tokens",
        )
        (frame, row, column), image = positions.unbind(1), image_of(positions)
        frames, _, width = grid[0][image].unbind(1)
        areas = grid[0][:, 1] * grid[0][:, 2]
        square = row // down * (width // across) + column // across
        place = starts(areas)[image] + (square * down + row % down) * across + column % across
        return [
            {"position_ids": positions[:, 1:]},
            {"cu_seqlens": ops.grid_cu_seqlens(*grid, False)},
            taps_of(grid, table),
            {"frame_index": frame + (frames > 1).long()},
            {"temporal_merge_index": (place, 1 / frames.float(), output_size(areas.sum() // (down * across)))},
        ]


@dataclass(frozen=True)
class ShuffledWindows(StockGrid):
    """Patches come row by row, meet in windows, and are gathered into squares at the end."""

    def merge_size(self, tower: Any) -> int:
        return tower.merge_size  # type: ignore[no-any-return]

    def marked(self, call: Pass) -> Arguments:
        return call.keywords  # Its blocks get none of its keywords, so a mark would not reach them.

    def bookkeeping(self, call: Pass) -> list[Arguments]:
        grid, tower, table = self.grid(call, 1), call.tower, call.tower.patch_embedder
        order, window_offsets = ops.grid_windows(*grid, tower.window_size // tower.patch_size)
        by_squares = ops.grid_positions(*self.grid(call))
        (frame, row, column), image = by_squares.unbind(1), image_of(by_squares)
        frames, height, width = grid[0].unbind(1)
        shuffle = starts(frames * height * width)[image] + (frame * height[image] + row) * width[image] + column
        taps = taps_of((torch.stack([frames, width, height], dim=1), *grid[1:]), table)
        # The table is padded with zeros. A tap beyond it has been moved onto its neighbour.
        first, last, side = taps["interp_indices"][:, 0], taps["interp_indices"][:, 3], table.num_grid_per_side
        rows = torch.stack([last // side > 0, first // side < side - 1], dim=1)
        columns = torch.stack([last % side > 0, first % side < side - 1], dim=1)
        taps["interp_weights"] = taps["interp_weights"] * (rows[:, :, None] & columns[:, None]).flatten(1)
        return [
            {"position_ids": ops.grid_positions(*grid)[:, 1:]},
            {"cu_seqlens": ops.grid_cu_seqlens(*grid)},
            {"window_index": order, "cu_window_seqlens": window_offsets},
            {"pixel_shuffle_index": shuffle},
            taps,
        ]
