"""transformers' rotary tables, which are as wide as the channels that they turn."""

import torch
from torch import Tensor

from vitops.integrations.transformers.tracing import is_readable


def half_of(table: Tensor, interleaved: bool) -> Tensor:
    """As our ops take it."""
    # torch 2.11 cannot tell the size of a slice, where the width follows from a count of patches.
    return table[:, ::2] if interleaved else table.unflatten(1, (2, -1))[:, 0]


def repeat_their_halves(cos: Tensor, sin: Tensor, interleaved: bool) -> bool:
    """Tables that learn are left whole, since each half has a gradient of its own."""
    if not is_readable(cos) or cos.requires_grad or sin.requires_grad:
        return False
    both = torch.stack([cos, sin])
    return torch.equal(both[..., ::2], both[..., 1::2]) if interleaved else torch.equal(*both.chunk(2, dim=-1))


def turned(x: Tensor, cos: Tensor, sin: Tensor, groups: int) -> Tensor:
    """`[T, H, D]`, by any tables. In each of `groups` runs of channels, the first half pairs with the second."""
    width = cos.shape[1]
    first, second = x[..., :width].unflatten(-1, (groups, 2, -1)).unbind(-2)
    out = x[..., :width] * cos[:, None] + torch.stack([-second, first], dim=-2).flatten(-3) * sin[:, None]
    return out if width == x.shape[-1] else torch.cat([out, x[..., width:]], dim=-1)
