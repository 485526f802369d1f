"""What a kernel is handed: one call, checked and in normal form.

Every tensor may have any strides and storage offset, and none may be written. A kernel never sees an
empty tensor or a pack of no segments. It returns fresh, contiguous tensors.

Plugins get these objects, so each of their attributes is public.
"""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, replace
from math import inf
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from vitops.kernels import devices
from vitops.kernels.known_offsets import bounds, known, known_offsets
from vitops.meta.attention import attention_gradients, attention_outputs, read_offsets

FEATURES = ("softcap", "alibi_slopes", "grid_bias")


@dataclass(slots=True)
class AttentionCall:
    """Asks for `(out [T, H, Dv], lse [H, T])`."""

    kernel: ClassVar[str] = "attention"

    q: Tensor  # [T, H, D]
    k: Tensor  # [Tk, Hk, D]
    v: Tensor  # [Tk, Hk, Dv]
    # [S + 1], int32 or int64. Checked if on the CPU; on q's device they may hold anything.
    cu_seqlens: Tensor
    cu_seqlens_k: Tensor  # `cu_seqlens` itself where the caller gave none
    max_seqlen: int | None  # an unchecked hint
    scale: float  # finite; may be zero or negative
    # Query i of Lq sees key j of Lk if -left <= j - (i + Lk - Lq) <= right; -1 is open. Causal is right = 0.
    window: tuple[int, int]
    # Each of these is None unless the backend has named its feature. They change a scaled score in this order.
    _: KW_ONLY
    softcap: float | None = None  # positive
    alibi_slopes: Tensor | None = None  # [S, H], in lse's dtype
    # [T, H, R] and [T, H, C], in q's dtype. Such a call has no other change, no mask and no offsets for its keys.
    row_bias: Tensor | None = None
    column_bias: Tensor | None = None

    @property
    def lengths(self) -> list[int]:
        """Of each segment. It waits for the device if the offsets are on one."""
        return lengths_of(self.cu_seqlens)

    @property
    def lengths_k(self) -> list[int]:
        return lengths_of(self.cu_seqlens_k)

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def dtype(self) -> torch.dtype:
        return self.q.dtype


@dataclass(slots=True)
class RotaryAttentionCall(AttentionCall):
    """Asks for attention over q and k rotated and then rounded to their dtype."""

    cos: Tensor  # [T, R/2], of any float dtype
    sin: Tensor
    interleaved: bool


@dataclass(slots=True)
class AttentionBackwardCall(AttentionCall):
    """Asks for `(grad_q, grad_k, grad_v)`, and those of any bias. Any backend may have made `out` and `lse`."""

    kernel: ClassVar[str] = "attention_backward"

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


@dataclass(slots=True)
class RotaryCall:
    """Asks for each of `xs` rotated."""

    kernel: ClassVar[str] = "rotary"

    xs: tuple[Tensor, ...]  # one or two of [B, T, H, D] that differ in H alone
    cos: Tensor  # [B, T, R/2], of any float dtype
    sin: Tensor
    interleaved: bool
    inverse: bool  # turn the other way, as the backward pass does

    @property
    def device(self) -> torch.device:
        return self.xs[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.xs[0].dtype


Call = AttentionCall | RotaryCall
AnyAttention = TypeVar("AnyAttention", bound=AttentionCall)


def tables_of(call: AttentionCall) -> tuple[Tensor, ...]:
    """The two tables of a grid's bias, or none."""
    return () if call.row_bias is None or call.column_bias is None else (call.row_bias, call.column_bias)


def features_of(call: Call) -> tuple[str, ...]:
    """What a backend must have opted in to."""
    if isinstance(call, RotaryCall) or (call.softcap is None and call.alibi_slopes is None and call.row_bias is None):
        return ()
    used = call.softcap, call.alibi_slopes, call.row_bias
    return tuple(name for name, value in zip(FEATURES, used, strict=True) if value is not None)


def empty_gradients(call: AttentionCall) -> tuple[Tensor, ...]:
    """Uninitialised results of the backward pass."""
    return attention_gradients(call.q, call.k, call.v, *tables_of(call))


def with_one_batch(call: RotaryCall) -> RotaryCall:
    """From the op's own tensors, which may have any number of batch dimensions. A plugin sees no others."""
    batch = call.xs[0].shape[:-3]
    size = batch.numel()
    cos, sin = (table.expand(*batch, -1, -1).reshape(size, *table.shape[-2:]) for table in (call.cos, call.sin))
    return RotaryCall(
        tuple([x.reshape(size, *x.shape[-3:]) for x in call.xs]), cos, sin, call.interleaved, call.inverse
    )


def lengths_of(offsets: Tensor) -> list[int]:
    return list(found.lengths) if (found := known(offsets)) else offsets.diff().tolist()


def kind_of(call: Call) -> Hashable:
    """Calls of one kind get the same backend, if their offsets are the same known ones or are not known at all.

    None where the choice may depend on more.
    """
    if isinstance(call, RotaryCall):
        x, cos = call.xs[0], call.cos
        return x.device, x.dtype, x.shape, call.xs[-1].shape, cos.shape, cos.dtype, call.interleaved, call.inverse
    q, offsets = call.q, call.cu_seqlens
    if (offsets.is_cpu and not bounds(offsets)) or call.cu_seqlens_k is not offsets:
        return None
    more: Hashable = None
    if isinstance(call, RotaryAttentionCall):
        more = call.cos.shape, call.cos.dtype, call.interleaved
    elif isinstance(call, AttentionBackwardCall):
        more = call.grad_lse is None, devices.must_be_deterministic()
    if features := features_of(call):
        more = more, features, call.softcap, *[table.shape for table in tables_of(call)]
    options = call.max_seqlen, call.scale, call.window, torch.are_deterministic_algorithms_enabled()
    return q.device, q.dtype, q.shape, call.v.shape, offsets.shape, options, more


def widest_head(call: Call) -> int:
    return call.xs[0].shape[-1] if isinstance(call, RotaryCall) else max(call.q.shape[2], call.v.shape[2])


def blank_results(call: AttentionCall) -> Any:
    """What the call gives if no query sees a key."""
    if isinstance(call, AttentionBackwardCall):
        return tuple(grad.zero_() for grad in empty_gradients(call))
    out, lse = attention_outputs(call.q, call.v)
    return out.zero_(), lse.fill_(-inf)


def checked_offsets(call: AttentionCall) -> tuple[list[int], list[int]]:
    """Of the queries and of the keys, read on the host. They are one list if they are one tensor."""
    offsets = offsets_within("cu_seqlens", call.cu_seqlens, len(call.q))
    if call.cu_seqlens_k is call.cu_seqlens:
        return offsets, offsets
    return offsets, offsets_within("cu_seqlens_k", call.cu_seqlens_k, len(call.k))


def with_known_offsets(call: AnyAttention) -> AnyAttention:
    """For a backend that reads the offsets several times, and should wait for the device once at most."""
    if known(call.cu_seqlens) and known(call.cu_seqlens_k):
        return call
    values, key_values = checked_offsets(call)
    offsets = known_offsets(values, torch.device("cpu"))
    key_offsets = offsets if key_values is values else known_offsets(key_values, offsets.device)
    return replace(call, cu_seqlens=offsets, cu_seqlens_k=key_offsets)


def offsets_within(name: str, offsets: Tensor, tokens: int) -> list[int]:
    found = known(offsets)
    return found.values if found and found.values[-1] <= tokens else read_offsets(name, offsets, tokens)
