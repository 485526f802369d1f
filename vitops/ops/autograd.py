"""The autograd kernel of every op.

`torch.library.register_autograd` gives zeros under forward-mode AD and fails under `torch.func.grad`,
so the kernel is our own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from vitops.kernels.choice.registry import forced_name, forcing


@dataclass(frozen=True)
class Derivative:
    """How to differentiate an op. Arguments go by their names in its schema."""

    # (arguments, outputs, names of the arguments that need gradients) -> what `gradients` is given
    save: Callable[[dict[str, Any], Any, set[str]], dict[str, Any]]
    # (one gradient or None per output, **saved) -> the gradients of the leading arguments
    gradients: Callable[..., Sequence[Tensor | None]]


def autograd_kernel(op: OpOverload, derivative: Derivative | None) -> Callable[..., Any]:
    function = _autograd_function(op, derivative)
    below_autograd = torch._C._after_autograd_keyset

    def kernel(keyset: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError(f"{op.name()} does not support forward-mode AD")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            with enable_single_level_autograd_function():
                return function.apply(keyset & below_autograd, *args)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & below_autograd, *args)

    return kernel


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _autograd_function(op: OpOverload, derivative: Derivative | None) -> Any:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}

    def forward(ctx: Any, keyset: Any, *args: Any) -> Any:
        # Applying a function turns both modes off, but an outer `torch.func` transform must still see the call.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), torch._C._AutoDispatchBelowAutograd():
            outputs = op.redispatch(keyset, *args)
        if derivative is not None:
            wanted = {name for name, needed in zip(defaults, ctx.needs_input_grad[1:], strict=False) if needed}
            saved = derivative.save(defaults | dict(zip(defaults, args, strict=False)), outputs, wanted)
            tensors = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
            ctx.save_for_backward(*tensors.values())
            ctx.tensor_names = list(tensors)
            ctx.options = {name: value for name, value in saved.items() if name not in tensors}
            ctx.backend = forced_name()
            ctx.set_materialize_grads(False)
        return outputs

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if derivative is None:
            raise NotImplementedError(f"{op.name()} has no derivative: vitops does not support second derivatives")
        gradients: Sequence[Tensor | None] = ()
        if any(grad is not None for grad in grads):
            tensors = dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
            with forcing(ctx.backend):
                gradients = derivative.gradients(*grads, **tensors, **ctx.options)
        by_input = dict(enumerate(gradients, start=1))
        return tuple(by_input.get(index) if needed else None for index, needed in enumerate(ctx.needs_input_grad))

    # A single-level function is one that may run inside the dispatcher, below `torch.func`'s transforms.
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(op.name().replace("::", "_"), (_SingleLevelFunction,), members)
