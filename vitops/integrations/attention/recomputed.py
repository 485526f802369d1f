"""Private ops that choose how to attend at run time. Their backward pass repeats the forward one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("_vitops", "FRAGMENT")


def define(name: str, arguments: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    """The op takes q, k and v, and then `arguments`, whose tensors come first and get no gradient."""
    arguments = f"Tensor q, Tensor k, Tensor v, {arguments}"
    tensors, count = arguments.count("Tensor"), arguments.count(",") + 1
    _library.define(f"{name}({arguments}) -> Tensor")
    _library.define(f"{name}_backward(Tensor grad, {arguments}) -> (Tensor, Tensor, Tensor)")
    op, backward_op = (getattr(torch.ops._vitops, each).default for each in (name, f"{name}_backward"))

    def backward(grad: Tensor, *given: Any) -> tuple[Tensor, ...]:
        # The dispatcher turns autograd off around a kernel, and leaving `inference_mode` turns it on again.
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in given[:3]]
            out = run(*inputs, *given[3:])
            if not out.requires_grad:  # No query saw a key.
                return tuple(x.new_zeros(x.shape) for x in inputs)
            return tuple(each.contiguous() for each in torch.autograd.grad(out, inputs, grad))

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:tensors])
        ctx.options = inputs[tensors:]

    def gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *backward_op(grad, *ctx.saved_tensors, *ctx.options), *[None] * (count - 3)

    _library.impl(op, run, "CompositeExplicitAutograd")
    _library.impl(backward_op, backward, "CompositeExplicitAutograd")
    torch.library.register_autograd(op, gradients, setup_context=save, lib=_library)
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_fake(
        backward_op, lambda grad, *given: tuple(x.new_empty(x.shape) for x in given[:3]), lib=_library
    )
    return op
