"""The pixels and the grid count merged tokens, and each image gains a class token."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.layouts.grids.base import OwnGrid, ops
from vitops.integrations.transformers.layouts.layout import Pass, Size
from vitops.integrations.transformers.miniature import noise_for


@dataclass(frozen=True)
class ClassTokens(OwnGrid):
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
