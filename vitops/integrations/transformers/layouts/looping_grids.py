"""Towers that take `grid_thw`, and loop over its images inside a module. In a trace, that module is replaced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.integrations.arguments import Arguments
from vitops.integrations.transformers.layouts.layout import Pass, Size, image_of, starts
from vitops.integrations.transformers.layouts.other_grids import StockGrid, ops, output_size
from vitops.integrations.transformers.watch import Watch


@dataclass(frozen=True)
class Antialiased(StockGrid):
    """A position table is resized to each image, with antialiasing."""

    def bookkeeping(self, call: Pass) -> list[Arguments]:
        return [{"cu_seqlens": ops.grid_cu_seqlens(*self.grid(call))}]

    def replacements(self) -> dict[str, Callable[..., Any]]:
        return {"embeddings": _embed_antialiased}


def _embed_antialiased(module: Any, watch: Watch, /, pixel_values: Tensor, grid_thw: Tensor) -> Any:
    if not watch.is_in_traced_pass:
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


class _Neighbours(NamedTuple):
    """This stands in for the grid, which the tower reads as a list for its convolutions alone."""

    places: Tensor  # `[T, taps]`, and holds each patch's neighbours, or T where the image ends

    def tolist(self) -> "_Neighbours":
        return self


@dataclass(frozen=True)
class Convolved(StockGrid):
    """Some blocks hold a depthwise convolution over each frame, in place of attention."""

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


@dataclass(frozen=True)
class MergedApart(StockGrid):
    """Each image has a merge size of its own, by which the output is shrunk."""

    names: ClassVar[tuple[str, ...]] = ("grid_thw", "merge_sizes")
    dynamic_dims: ClassVar[tuple[tuple[int, ...], ...]] = ((0,), (0,), (0,))

    def merge_size(self, tower: Any) -> int:
        return 2

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        pixels, grid = super().inputs(tower, sizes)
        merge_sizes = [3 if height % 3 == width % 3 == 0 else 2 - height % 2 for _, height, width in sizes]
        return pixels, grid, grid.new_tensor(merge_sizes)

    def bookkeeping(self, call: Pass) -> list[Arguments]:
        grid = self.grid(call, 1)
        merge, width, square, in_square = _squares(grid[0], grid[1], call.keywords["merge_sizes"])
        row = square // (width // merge) * merge + in_square // merge
        column = square % (width // merge) * merge + in_square % merge
        return [{"position_ids": torch.stack([row, column], dim=1)}, {"cu_seqlens": ops.grid_cu_seqlens(*grid)}]

    def replacements(self) -> dict[str, Callable[..., Any]]:
        return {":pixel_unshuffle": _shrink}


def _squares(grid: Tensor, count: int, merge_sizes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each patch's merge size, the width of its image, its square in the frame, and its place in that."""
    positions, sizes = ops.grid_positions(grid, count, 1), merge_sizes.to(grid.device)
    is_whole = (sizes > 0).all() & (grid[:, 1:] % sizes.clamp(min=1)[:, None] == 0).all()
    assert_on_device(is_whole, "grid_thw's heights and widths must be multiples of merge_sizes")
    image = image_of(positions)
    merge, width = sizes.clamp(min=1)[image], grid[image, 2]
    in_frame = positions[:, 1] * width + positions[:, 2]
    return merge, width.maximum(merge), in_frame // (merge * merge), in_frame % (merge * merge)


def _shrink(tower: Any, watch: Watch, /, hidden_states: Tensor, grid_thw: Tensor, merge_sizes: Tensor) -> Any:
    """Bilinear shrinking by a whole factor reads only the middle of each square."""
    if not watch.is_in_traced_pass:
        return type(tower).pixel_unshuffle(tower, hidden_states, grid_thw, merge_sizes)
    merge, _, _, in_square = _squares(grid_thw.to(hidden_states.device), hidden_states.shape[0], merge_sizes)
    places = torch.stack([in_square // merge, in_square % merge])
    down, across = ((places == (merge - 1) // 2).float() + (places == merge // 2).float()) / 2
    opens, terms = (in_square == 0).long(), hidden_states * (down * across)[:, None]
    sums = terms.new_zeros(output_size(opens.sum()), terms.shape[1]).index_add(0, opens.cumsum(0) - 1, terms)
    return sums.to(hidden_states.dtype)
