"""Each image has a merge size of its own, by which the output is shrunk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.layouts.grids.base import OwnGrid, ops, output_size
from vitops.integrations.transformers.layouts.layout import Pass, Size
from vitops.integrations.transformers.layouts.own import image_of
from vitops.integrations.transformers.watch import Watch


@dataclass(frozen=True)
class MergedApart(OwnGrid):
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
