"""Second derivatives for a result of our ops, where the code that they stand in for has them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def twice_differentiable(out: Tensor, formula: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """`out`, which equals `formula(*operands)`. A backward pass with `create_graph` goes through the formula."""
    return _RoundTheOp.apply(out, formula, *operands)  # type: ignore[no-any-return]


class _RoundTheOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, formula: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.formula = formula
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return grad, None, *[None] * len(needed)
        # One operand may be made from another, which without a view of its own would get that share twice.
        operands = [x.view_as(x) for x in ctx.saved_tensors]
        with sdpa_kernel(SDPBackend.MATH):
            out = ctx.formula(*(x.to(grad.dtype) for x in operands))
        wanted = [x for x, is_needed in zip(operands, needed, strict=True) if is_needed]
        grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
        return None, None, *(next(grads) if is_needed else None for is_needed in needed)
