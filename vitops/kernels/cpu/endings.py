"""What the kernel for linear layers can do to its results: apply an activation, and then add a residual."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

# These are in the order of their numbers in csrc/abi.h.
ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x,
    F.gelu,
    partial(F.gelu, approximate="tanh"),
    lambda x: x * torch.sigmoid(1.702 * x),
    F.silu,
)


def ended(out: Tensor, activation: int, residual: Tensor | None) -> Tensor:
    """The same, for a product that ran elsewhere."""
    out = ACTIVATIONS[activation](out).contiguous()
    return out if residual is None else out.add_(residual.reshape(out.shape))
