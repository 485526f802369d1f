"""Some blocks hold a depthwise convolution over each frame, in place of attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.layouts.grids.base import OwnGrid, ops
from vitops.integrations.transformers.layouts.layout import Pass
from vitops.integrations.transformers.layouts.own import image_of, starts
from vitops.integrations.transformers.watch import Watch


class _Neighbours(NamedTuple):
    """Stands in for the grid, which the tower reads as a list for its convolutions alone."""

    places: Tensor  # [T, taps]: each patch's neighbours, or T where the image ends

    def tolist(self) -> "_Neighbours":
        return self


@dataclass(frozen=True)
class Convolved(OwnGrid):
    def bookkeeping(self, call: Pass) -> list[Arguments]:
        grid = self.grid(call)
        return [{"position_ids": ops.grid_positions(*grid)[:, 1:]}, {"cu_seqlens": ops.grid_cu_seqlens(*grid)}]

    def stand_ins(self, call: Pass) -> Arguments:
        if not call.watch.is_all_unobserved():
            return {}
        grid, count, merge = self.grid(call)
        positions, size = ops.grid_positions(grid, count, merge), call.tower.config.conv_kernel_size
        image, taps = image_of(positions), torch.arange(size**2, device=grid.device)
        height, width = grid[image, 1:2], grid[image, 2:]
        row, column = positions[:, 1:2] + taps // size - size // 2, positions[:, 2:] + taps % size - size // 2
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        row, column = row.clamp(min=0), column.clamp(min=0)
        frame_start = starts(grid[:, 0] * grid[:, 1] * grid[:, 2])[image, None] + positions[:, :1] * height * width
        in_frame = ((row // merge * (width // merge) + column // merge) * merge + row % merge) * merge + column % merge
        return {"grid_thw": _Neighbours(torch.where(is_inside, frame_start + in_frame, count))}

    def replacements(self) -> dict[str, Callable[..., Any]]:
        return {"layers.*.conv": _convolve}


def _convolve(module: Any, watch: Watch, /, hidden_states: Tensor, grid_thw: Any, **kwargs: Any) -> Any:
    if not isinstance(grid_thw, _Neighbours):
        return type(module).forward(module, hidden_states, grid_thw, **kwargs)
    before, after, x = module.in_proj(hidden_states).chunk(3, dim=-1)
    wide = torch.promote_types(x.dtype, torch.float32)
    padded, weights = torch.nn.functional.pad(before * x, (0, 0, 0, 1)).to(wide), module.spatial_conv.weight.flatten(1)
    mixed = sum(
        padded[places] * weight for places, weight in zip(grid_thw.places.unbind(1), weights.unbind(1), strict=True)
    )
    return module.out_proj(after * mixed.to(x.dtype))  # type: ignore[union-attr]
