"""What they share. It serves as it is for those whose blocks alone compile."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.layouts.layout import Pass, Size, patch_shape
from vitops.integrations.transformers.layouts.own import Own
from vitops.integrations.transformers.miniature import noise_for

ops = torch.ops.vitops


@dataclass(frozen=True)
class OwnGrid(Own):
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

    def grid(self, call: Pass, merge_size: int | None = None) -> tuple[Tensor, int, int]:
        """What every grid op takes first."""
        grid = call.keywords[self.names[0]].to(call.pixels.device)
        return grid, call.pixels.shape[0], merge_size or self.merge_size(call.tower)


def taps_of(grid: tuple[Any, ...], table: Any) -> Arguments:
    how = table.num_grid_per_side, table.interpolation_mode, table.interpolation_align_corners
    indices, weights = ops.grid_interpolation(*grid, *how)
    return {"interp_indices": indices, "interp_weights": weights}


def output_size(count: Tensor) -> Any:
    """Of an output that does not follow from the inputs' shapes. Only the last few ops depend on it."""
    size = count.item()
    torch._check(size >= 1)
    return size
