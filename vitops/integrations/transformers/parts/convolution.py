"""A patch embedding that is written as a convolution."""

from typing import Any

from torch import Tensor

from vitops.integrations.linear_layers import fastest_linear
from vitops.integrations.rewrites import Rewrite
from vitops.integrations.watching import is_traced


def forward(module: Any, rewrite: Rewrite, /, input: Tensor) -> Any:
    """A convolution over exactly one kernel's worth of input is a matrix product, and much faster as one."""
    if _is_plain(module) and not rewrite.why_not(module):
        weight = module.weight
        if input.dim() == weight.dim() and input.shape[1:] == weight.shape[1:]:
            # With channels last, flattening must copy either the input or the weight, so it copies the smaller.
            if not is_traced(input) and len(input) > len(weight) and input.movedim(1, -1).is_contiguous():
                input, weight = input.movedim(1, -1), weight.movedim(1, -1)
            out = fastest_linear(input.flatten(1), weight.flatten(1), module.bias)
            return out.unflatten(1, (-1, *[1] * (input.dim() - 2)))
    return type(module).forward(module, input)


def _is_plain(module: Any) -> bool:
    unpadded = module.padding == "valid" or module.padding == (0,) * len(module.dilation)
    return unpadded and module.dilation == (1,) * len(module.dilation) and module.groups == 1
