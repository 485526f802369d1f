"""Backends from outside the package. Their results are checked, since compiled code trusts the fakes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import fields

import torch
from torch import Tensor

from vitops.kernels import reference
from vitops.kernels.adapt import adapters
from vitops.kernels.adapt.adapters import Kernel
from vitops.kernels.adapt.host_lengths import lengths_on_host
from vitops.kernels.backend import (
    AttentionBackwardKernel,
    Backend,
    RotaryAttentionKernel,
    RotaryKernel,
)
from vitops.kernels.calls import (
    FEATURES,
    AttentionBackwardCall,
    AttentionCall,
    Call,
    RotaryCall,
    empty_gradients,
    widest_head,
    with_one_batch,
)
from vitops.kernels.choice import registry
from vitops.meta.attention import attention_outputs
from vitops.meta.checks import check_positive
from vitops.meta.rotary import rotary_outputs


def register_backend(
    name: str,
    *,
    attention: Callable[[AttentionCall], tuple[Tensor, Tensor] | Tensor] | None = None,
    rotary_attention: RotaryAttentionKernel | None = None,
    attention_backward: AttentionBackwardKernel | None = None,
    rotary: RotaryKernel | None = None,
    unavailable: Callable[[], str | None] | None = None,
    declines: Callable[[Call], str | None] | None = None,
    priority: int = 100,
    head_size: int | None = None,
    host_lengths: bool = False,
    contiguous: bool = False,
    full_width_tables: bool = False,
    features: Collection[str] = (),
) -> None:
    """Add a backend. Each kernel takes one call object; docs/plugins.md lists their fields.

    `unavailable()` and `declines(call)` return a reason, or None. The backend of highest `priority`
    that takes a call gets it. Built-in ones lie between 0 and 99, so a negative one runs only when forced.

    `features` names those of "softcap", "alibi_slopes" and "grid_bias" that its attention kernels take. It never gets a
    call with either of the first two unless it names them. Without the third, it gets the bias as wider heads.

    The other options say what the kernels demand, and vitops adapts each call:

    Args:
        head_size: attention gets heads padded to this size, with the scale kept. Larger ones are declined.
        host_lengths: attention gets offsets on the host, with no empty segment and no row outside one.
        contiguous: every tensor is contiguous and starts on a 16-byte boundary.
        full_width_tables: cos and sin have a column for each rotated channel.

    On a device other than `cuda`, a patched tower with no `device_map` keeps its offsets on the host. With or without
    one, `host_lengths` and a call's `lengths` cost a tower no copy in each layer. Other offsets that are on a device
    are copied in each call.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a non-empty string, got {name!r}")
    if attention is None and attention_backward is None and rotary is None:
        raise ValueError(f"backend {name!r} needs a kernel: attention, attention_backward or rotary")
    if rotary_attention is not None and attention is None:
        raise ValueError(f"backend {name!r} has rotary_attention, so it needs attention too")
    if head_size is not None:
        check_positive("head_size", head_size)
    if isinstance(features, str) or not set(features) <= set(FEATURES):
        raise ValueError(f"features must be a collection of names from {FEATURES}, got {features!r}")

    def adapted(kernel: Kernel | None, *, attends: bool = True, rotates: bool = False) -> Kernel | None:
        if kernel is None:
            return None
        if not callable(kernel):
            raise TypeError(f"backend {name!r}: a kernel must be callable, got {kernel!r}")
        kernel = _checked(name, kernel)
        if contiguous:
            kernel = adapters.contiguous_inputs(kernel)
        if full_width_tables and rotates:
            kernel = adapters.full_width_tables(kernel)
        if head_size is not None and attends:
            kernel = adapters.padded_heads(kernel, lambda _: head_size)
        return lengths_on_host(kernel) if host_lengths and attends else kernel

    def why_declined(call: Call) -> str | None:
        if reason := registry.why_unavailable(registry.find(name)):  # `declines` may rely on what that imports
            return reason
        if head_size and isinstance(call, AttentionCall) and widest_head(call) > head_size:
            return f"takes head sizes up to {head_size}, not {widest_head(call)}"
        return declines(with_one_batch(call) if isinstance(call, RotaryCall) else call) if declines else None

    registry.add(
        Backend(
            name,
            priority,
            attention=adapted(attention),
            checks_offsets=host_lengths,
            rotary_attention=adapted(rotary_attention, rotates=True),
            attention_backward=adapted(attention_backward),
            rotary=adapted(rotary, attends=False, rotates=True),
            features=tuple(features),
            unavailable=unavailable,
            declines=why_declined,
            is_fused_on=lambda device, dtype: attention is not None,
            is_external=True,
            describe=lambda: "registered from outside vitops",
        )
    )


def _checked(name: str, kernel: Kernel) -> Kernel:
    def checked_kernel(call: Call) -> tuple[Tensor, ...]:
        results = kernel(call)
        if type(call) is AttentionCall and isinstance(results, Tensor):
            results = results, reference.log_sum_exp(call)
        found = [_describe(each) for each in results] if isinstance(results, tuple | list) else _describe(results)
        expected = [_describe(each) for each in _expected_results(call)]
        if found != expected:
            raise RuntimeError(f"backend {name!r}: {call.kernel} must return {expected}, got {found}")
        return tuple(_fresh(each, call) for each in results)

    return checked_kernel


def _fresh(result: Tensor, call: Call) -> Tensor:
    """Compiled code may overwrite a result, so one that shares an input's memory is copied."""
    values = [getattr(call, field.name) for field in fields(call)] + list(getattr(call, "xs", ()))
    is_shared = any(isinstance(each, Tensor) and each.untyped_storage() is result.untyped_storage() for each in values)
    return (
        result.clone(memory_format=torch.contiguous_format)
        if is_shared or result.storage_offset()
        else result.contiguous()
    )


def _expected_results(call: Call) -> Sequence[Tensor]:
    match call:
        case RotaryCall():
            return rotary_outputs(call.xs)
        case AttentionBackwardCall():
            return empty_gradients(call)
        case AttentionCall():
            return attention_outputs(call.q, call.v)


def _describe(value: object) -> str:
    return f"{value.dtype} {list(value.shape)} on {value.device}" if isinstance(value, Tensor) else repr(value)
