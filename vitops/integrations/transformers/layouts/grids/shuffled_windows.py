"""Patches come row by row, meet in windows, and are gathered into squares at the end."""

from dataclasses import dataclass
from typing import Any

import torch

from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.layouts.grids.base import OwnGrid, ops, taps_of
from vitops.integrations.transformers.layouts.layout import Pass
from vitops.integrations.transformers.layouts.own import image_of, starts


@dataclass(frozen=True)
class ShuffledWindows(OwnGrid):
    def merge_size(self, tower: Any) -> int:
        return tower.merge_size  # type: ignore[no-any-return]

    def marked(self, call: Pass) -> Arguments:
        return call.keywords  # its blocks get none of them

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
