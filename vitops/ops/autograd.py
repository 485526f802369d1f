"""The autograd kernel of every op.

`torch.library.register_autograd` gives zeros under forward-mode AD and fails under `torch.func.grad`,
so the kernel is our own wherever torch has its parts.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor  # type: ignore[attr-defined]
from torch.autograd import forward_ad

from vitops._internals import torch as internals
from vitops._internals.private import MissingNameError
from vitops.kernels.choice.registry import forced_name, forcing


@dataclass(frozen=True)
class Derivative:
    """How to differentiate an op. Arguments go by their names in its schema."""

    # (arguments, outputs, names of the arguments that need gradients) -> what `gradients` is given
    save: Callable[[dict[str, Any], Any, set[str]], dict[str, Any]]
    # (one gradient or None per output, **saved) -> the gradients of the leading arguments
    gradients: Callable[..., Sequence[Tensor | None]]


@dataclass(frozen=True)
class _Rule:
    """An op's derivative, in the terms of an autograd function whose first `skipped` inputs are not the op's."""

    name: str
    defaults: dict[str, Any]
    derivative: Derivative | None
    skipped: int

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        if self.derivative is None:
            return
        needs = zip(self.defaults, ctx.needs_input_grad[self.skipped :], strict=False)
        arguments = self.defaults | dict(zip(self.defaults, inputs, strict=False))
        saved = self.derivative.save(arguments, output, {name for name, needed in needs if needed})
        tensors = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
        ctx.save_for_backward(*tensors.values())
        ctx.tensor_names = list(tensors)
        ctx.options = {name: value for name, value in saved.items() if name not in tensors}
        ctx.backend = forced_name()
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if self.derivative is None:
            raise NotImplementedError(
                f"{self.name} has no derivative: second derivatives and the raw int8 ops' gradients are not supported"
            )
        gradients: Sequence[Tensor | None] = ()
        if any(grad is not None for grad in grads):
            tensors = dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
            with forcing(ctx.backend):
                gradients = self.derivative.gradients(*grads, **tensors, **ctx.options)
        by_input = dict(enumerate(gradients, start=self.skipped))
        return tuple(by_input.get(index) if needed else None for index, needed in enumerate(ctx.needs_input_grad))


def register_autograd(
    library: torch.library.Library,
    op: Any,
    schema: Any,
    derivative: Derivative | None,
    run: Callable[..., Any],
    composed: Callable[..., Any] | None,
) -> Callable[..., Any]:
    """Returns what the op's device kernels are to run: `run`, unless they must refuse forward-mode AD themselves."""
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    try:
        parts = internals.autograd()
    except MissingNameError as error:
        warnings.warn(f"vitops: {error}", stacklevel=1)
        rule = _Rule(op.name(), defaults, derivative, skipped=0)
        torch.library.register_autograd(op, rule.backward, setup_context=rule.save, lib=library)
        return lambda *args: _with_tangents(op, None, args) if _has_tangents(args) else run(*args)
    kernel = _kernel(op, _Rule(op.name(), defaults, derivative, skipped=1), parts, run, composed)
    library.impl(op, kernel, "Autograd", with_keyset=True)
    return run


def _kernel(
    op: Any, rule: _Rule, parts: Any, run: Callable[..., Any], composed: Callable[..., Any] | None
) -> Callable[..., Any]:
    def forward(ctx: Any, keyset: Any, *args: Any) -> Any:
        # Applying a function turns both modes off, but an outer `torch.func` transform must still see the call.
        with torch.enable_grad(), parts.set_forward_mode(True), parts.below():
            outputs = _without_views(op.redispatch(keyset, *args))
        rule.save(ctx, args, outputs)
        return outputs

    members = {"forward": staticmethod(forward), "backward": staticmethod(rule.backward)}
    function: Any = type(op.name().replace("::", "_"), (parts.function,), members)

    plain_keysets = {
        DispatchKeySet(getattr(DispatchKey, device)).add(getattr(DispatchKey, f"Autograd{device}")).raw_repr()
        for device in ("CPU", "CUDA")
    }

    def kernel(keyset: Any, *args: Any) -> Any:
        if parts.in_forward_mode() and _has_tangents(args):
            return _with_tangents(op, composed, args)
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args):
            with parts.allow_function():
                return function.apply(keyset & parts.keys_below, *args)
        if keyset.raw_repr() in plain_keysets:  # a second trip through the dispatcher would end at `run`
            return _without_views(run(*args))
        with parts.below():
            return op.redispatch(keyset & parts.keys_below, *args)

    return kernel


def _without_views(outputs: Any) -> Any:
    """A kernel may return a view of its own fresh tensor, to which autograd would allow no write."""
    if isinstance(outputs, Tensor):
        return outputs if internals.base_of(outputs) is outputs else outputs.detach()
    return tuple([x if internals.base_of(x) is x else x.detach() for x in outputs])


def _has_tangents(args: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args)


def _with_tangents(op: Any, composed: Callable[..., Any] | None, args: Sequence[Any]) -> Any:
    if composed is None:
        raise NotImplementedError(f"{op.name()} does not support forward-mode AD")
    return composed(*args)
