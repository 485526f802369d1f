"""Patches come row by row. Attention spans a clip, and the output is the mean of its frames."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.layouts.grids.base import OwnGrid, ops, output_size, taps_of
from vitops.integrations.transformers.layouts.layout import Pass, Size, patch_shape
from vitops.integrations.transformers.layouts.own import image_of, starts


@dataclass(frozen=True)
class PooledClips(OwnGrid):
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
