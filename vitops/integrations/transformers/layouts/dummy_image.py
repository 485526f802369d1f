"""Append a small blank image and cut it off again, so that no size inside a tower is ever 0 or 1."""

from typing import Any

import torch
from torch import Tensor

_DUMMY_TOKENS = 2  # merged tokens, side by side


def with_dummy_image(pixels: Tensor, grid_thw: Tensor, patch_dim: int, merge_size: int) -> tuple[Tensor, Tensor]:
    unit, patches = merge_size**2, pixels.shape[patch_dim]
    # Checked first, so that an error shows the caller's numbers.
    grid_thw = torch.ops.vitops.grid_checked(grid_thw, patches, merge_size)
    dummy_row = torch.tensor([[1, merge_size, _DUMMY_TOKENS * merge_size]], device=grid_thw.device)
    # The count is a multiple of `unit` by construction, so a trace needs no guard on that.
    padded_count = (patches // unit + _DUMMY_TOKENS) * unit
    padding = [0, 0] * (pixels.dim() - 1 - patch_dim) + [0, padded_count - patches]
    return torch.nn.functional.pad(pixels, padding), torch.cat([grid_thw, dummy_row])


def without_dummy_image(outputs: Any, padded_count: int, merge_size: int) -> Any:
    """`outputs` less the dummy's rows, which come last in window order too."""
    if isinstance(outputs, Tensor):
        rows = outputs.shape[-2]
        if rows == 1:  # pooled over the whole pack
            return outputs
        return outputs.narrow(-2, 0, rows - _DUMMY_TOKENS * (merge_size**2 if rows == padded_count else 1))
    if isinstance(outputs, (tuple, list)):  # Dynamo in torch 2.9 cannot trace a union
        return type(outputs)([without_dummy_image(each, padded_count, merge_size) for each in outputs])
    if outputs is None:
        return None
    return type(outputs)(
        **{name: without_dummy_image(each, padded_count, merge_size) for name, each in outputs.items()}
    )
