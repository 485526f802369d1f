"""The same values in other memory layouts. The gaps hold NaN, so a read in the wrong place shows."""

from collections.abc import Sequence
from math import nan
from typing import Literal

import torch
from torch import Tensor

Layout = Literal[
    "contiguous", "packed", "every other", "odd offset", "heads first", "channels first", "expanded", "overlapping"
]
# These hold fewer values than they show, so they keep only some of those that they are given.
SHARING = ("expanded", "overlapping")


def lay_out(tensors: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    """Copies of `tensors`, each of two dimensions or more."""
    if layout == "packed":
        whole = torch.cat([x.flatten(-2) for x in tensors], dim=-1)
        parts = whole.split([x.shape[-2] * x.shape[-1] for x in tensors], dim=-1)
        return [part.unflatten(-1, x.shape[-2:]) for part, x in zip(parts, tensors, strict=True)]
    return [_lay_out_one(x, layout) for x in tensors]


def _lay_out_one(x: Tensor, layout: Layout) -> Tensor:
    match layout:
        case "every other":
            return x.new_full((*x.shape, 2), nan)[..., 0].copy_(x)
        case "odd offset":
            return x.new_full((*x.shape[:-1], x.shape[-1] + 3), nan)[..., 1:-2].copy_(x)
        case "heads first":
            return x.transpose(0, -2).contiguous().transpose(0, -2).clone()
        case "channels first":
            return x.transpose(0, -1).contiguous().transpose(0, -1).clone()
        case "expanded":
            return x[..., :1, :].clone().expand(x.shape)
        case "overlapping":
            return torch.cat([x[..., 0, :], x[..., 1:, -1]], dim=-1).unfold(-1, x.shape[-1], 1)
    return x.clone(memory_format=torch.contiguous_format)
