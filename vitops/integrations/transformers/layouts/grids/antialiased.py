"""A position table is resized to each image, with antialiasing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.layouts.grids.base import OwnGrid, ops
from vitops.integrations.transformers.layouts.layout import Pass
from vitops.integrations.transformers.layouts.own import image_of
from vitops.integrations.transformers.watch import Watch


@dataclass(frozen=True)
class Antialiased(OwnGrid):
    def bookkeeping(self, call: Pass) -> list[Arguments]:
        return [{"cu_seqlens": ops.grid_cu_seqlens(*self.grid(call))}]

    def replacements(self) -> dict[str, Callable[..., Any]]:
        return {"embeddings": _embed_antialiased}


def _embed_antialiased(module: Any, watch: Watch, /, pixel_values: Tensor, grid_thw: Tensor) -> Any:
    if not watch.is_in_traced_pass or not watch.has_stock_methods("embeddings"):
        return type(module).forward(module, pixel_values, grid_thw)
    grid, side = grid_thw.to(pixel_values.device), module.position_embedding_size
    positions, table = (
        ops.grid_positions(grid, pixel_values.shape[0], module.config.spatial_merge_size),
        module.position_embedding.weight,
    )
    # A triangle about each patch's centre, as wide as a patch where the table is finer than the image.
    step = (side / grid[image_of(positions), 1:].float())[:, :, None]
    distance = (torch.arange(side, device=grid.device) + 0.5 - (positions[:, 1:, None] + 0.5) * step).abs()
    weights = (1 - distance / step.clamp(min=1)).clamp(min=0)
    down, across = (weights / weights.sum(2, keepdim=True)).unbind(1)
    with torch.autocast(table.device.type, enabled=False):
        resized = (down[:, :, None] * across[:, None]).flatten(1) @ table.float()
    return module.patch_embedding(pixel_values.to(module.patch_embedding.weight.dtype)) + resized.to(table.dtype)
