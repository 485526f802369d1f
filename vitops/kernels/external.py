"""Backends from outside the package. Their results are checked, since compiled code trusts the fakes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from vitops.kernels import registry
from vitops.kernels.backend import (
    AttentionBackwardKernel,
    AttentionKernel,
    Backend,
    RotaryAttentionKernel,
    RotaryKernel,
)
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, Call, RotaryCall
from vitops.meta.attention import attention_gradients, attention_outputs
from vitops.meta.rotary import rotary_outputs


def register_backend(
    name: str,
    *,
    attention: AttentionKernel | None = None,
    rotary_attention: RotaryAttentionKernel | None = None,
    attention_backward: AttentionBackwardKernel | None = None,
    rotary: RotaryKernel | None = None,
    unavailable: Callable[[], str | None] | None = None,
    declines: Callable[[Call], str | None] | None = None,
    priority: int = 100,
) -> None:
    """Add a backend. Each kernel takes one call object; docs/backends.md lists their fields.

    `unavailable()` and `declines(call)` return a reason, or None. The backend of highest `priority`
    that takes a call gets it. Built-in ones lie between 0 and 99, so a negative one runs only when forced.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a non-empty string, got {name!r}")
    if attention is None and attention_backward is None and rotary is None:
        raise ValueError(f"backend {name!r} needs a kernel: attention, attention_backward or rotary")
    if rotary_attention is not None and attention is None:
        raise ValueError(f"backend {name!r} has rotary_attention, so it needs attention too")
    registry.add(
        Backend(
            name,
            priority,
            attention=_checked(name, attention),
            rotary_attention=_checked(name, rotary_attention),
            attention_backward=_checked(name, attention_backward),
            rotary=_checked(name, rotary),
            unavailable=unavailable,
            declines=declines,
        )
    )


def _checked(name: str, kernel: Callable[[Any], Sequence[Tensor]] | None) -> Callable[[Any], Any] | None:
    if kernel is None:
        return None
    if not callable(kernel):
        raise TypeError(f"backend {name!r}: a kernel must be callable, got {kernel!r}")

    def checked_kernel(call: Call) -> tuple[Tensor, ...]:
        results = kernel(call)
        found = [_describe(each) for each in results] if isinstance(results, tuple | list) else _describe(results)
        expected = [_describe(each) for each in _expected_results(call)]
        if found != expected:
            raise RuntimeError(f"backend {name!r}: {call.kernel} must return {expected}, got {found}")
        return tuple(each.contiguous() for each in results)

    return checked_kernel


def _expected_results(call: Call) -> Sequence[Tensor]:
    match call:
        case RotaryCall():
            return rotary_outputs(call.xs)
        case AttentionBackwardCall():
            return attention_gradients(call.q, call.k, call.v)
        case AttentionCall():
            return attention_outputs(call.q, call.v)


def _describe(value: object) -> str:
    return f"{value.dtype} {list(value.shape)} on {value.device}" if isinstance(value, Tensor) else repr(value)
