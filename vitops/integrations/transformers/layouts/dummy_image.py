"""Append blank images and cut them off again: so that no size inside a tower is 0 or 1, or to fill a bucket.

Each is a segment of its own, so none can reach a real image.
"""

from typing import Any

import torch
from torch import Tensor

from vitops.integrations.arguments import map_tensors

_DUMMY_TOKENS = 2  # The blank image is this many merged tokens, side by side.


def with_dummy_image(pixels: Tensor, grid_thw: Tensor, patch_dim: int, merge_size: int) -> tuple[Tensor, Tensor]:
    unit, patches = merge_size**2, pixels.shape[patch_dim]
    # The grid is checked first, so that an error shows the caller's numbers.
    grid_thw = torch.ops.vitops.grid_checked(grid_thw, patches, merge_size)
    # The count is a multiple of `unit` by construction, so a trace needs no guard on that.
    return _padded(pixels, grid_thw, patch_dim, merge_size, (patches // unit + _DUMMY_TOKENS) * unit, [_DUMMY_TOKENS])


def filled(
    pixels: Tensor, grid_thw: Tensor, patch_dim: int, merge_size: int, patches: int, images: int
) -> tuple[Tensor, Tensor]:
    """Pad to this many patches and images. There must be room for a merged token in each image that is added."""
    tokens, count = (patches - pixels.shape[patch_dim]) // merge_size**2, images - len(grid_thw)
    widths = [(tokens + index) // count for index in range(count)]
    return _padded(pixels, grid_thw, patch_dim, merge_size, patches, widths)


def _padded(
    pixels: Tensor, grid_thw: Tensor, patch_dim: int, merge_size: int, patches: int, widths: list[int]
) -> tuple[Tensor, Tensor]:
    rows = torch.tensor([[1, merge_size, width * merge_size] for width in widths], device=grid_thw.device)
    padding = [0, 0] * (pixels.dim() - 1 - patch_dim) + [0, patches - pixels.shape[patch_dim]]
    return torch.nn.functional.pad(pixels, padding), torch.cat([grid_thw, rows])


def without_dummy_image(outputs: Any, padded_count: int, merge_size: int, tokens: int = _DUMMY_TOKENS) -> Any:
    """`outputs` less the rows of that many merged tokens, which come last in window order too."""

    def cut(x: Tensor) -> Tensor:
        rows = x.shape[-2]
        if rows == 1:  # This output is pooled over the whole pack.
            return x
        return x.narrow(-2, 0, rows - tokens * (merge_size**2 if rows == padded_count else 1))

    return map_tensors(cut, outputs)
