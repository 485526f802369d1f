"""`rotary_attention` and its backward op."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from vitops.kernels import dispatch
from vitops.kernels.calls import AttentionBackwardCall, RotaryAttentionCall
from vitops.meta.attention import (
    attention_gradients,
    attention_outputs,
    check_attention,
    check_attention_gradients,
    check_scale_is_a_number,
)
from vitops.meta.rotary import check_rotary, table_gradients
from vitops.ops import full_width
from vitops.ops.attention import (
    BACKWARD_ARGUMENTS,
    OPTIONS,
    SCORE_OPTIONS,
    checked_call,
    derivative_through,
    usable_hint,
)
from vitops.ops.library import define


@overload
def rotary_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    cu_seqlens: Tensor,
    *,
    interleaved: bool = ...,
    max_seqlen: int | Tensor | None = ...,
    scale: float | None = ...,
    causal: bool = ...,
    window: Sequence[int] | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def rotary_attention(*args: Any, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
@overload
def rotary_attention(*args: Any, return_lse: bool, **options: Any) -> Any: ...
def rotary_attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    cu_seqlens: Tensor,
    *,
    interleaved: bool = False,
    max_seqlen: int | Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] | None = None,
    return_lse: bool = False,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rotary_qk` and then `varlen_attention`, without the trip through memory. The tables are `[T, R/2]`."""
    check_scale_is_a_number(scale, softcap)
    hint = None if torch.compiler.is_compiling() else usable_hint(max_seqlen)
    results: tuple[Tensor, Tensor] = torch.ops.vitops.rotary_attention.default(
        q, k, v, cos, sin, cu_seqlens, interleaved, hint, scale, causal, window, softcap, alibi_slopes
    )
    full_width.refuse("rotary_attention", cos, sin)
    return results if return_lse else results[0]


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    cu_seqlens: Tensor,
    interleaved: bool = False,
    *options: Any,
) -> tuple[Tensor, Tensor]:
    call = checked_call(
        RotaryAttentionCall, q, k, v, cu_seqlens, None, *options, cos=cos, sin=sin, interleaved=interleaved
    )
    check_rotary("q", q, cos, sin)
    return dispatch.attention(call)


def _fake_attention(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor, _: bool = False, *options: Any
) -> tuple[Tensor, Tensor]:
    check_attention(q, k, v, cu_seqlens, None, *options)
    check_rotary("q", q, cos, sin)
    return attention_outputs(q, v)


def _backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    cu_seqlens: Tensor,
    interleaved: bool = False,
    max_seqlen: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] | None = None,
    table_grads: bool = False,
    *score_options: Any,
) -> tuple[Tensor, ...]:
    results: dict[str, Any] = {"out": out, "lse": lse, "grad_out": grad_out, "grad_lse": grad_lse}
    options: Any = max_seqlen, scale, causal, window, *score_options
    call = checked_call(AttentionBackwardCall, q, k, v, cu_seqlens, None, *options, **results)
    check_rotary("q", q, cos, sin)
    check_attention_gradients(grad_out, grad_lse, out, lse, q, v)
    return dispatch.rotary_attention_backward(call, cos, sin, interleaved, table_grads)


def _fake_backward(grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *rest: Any) -> Any:
    forward_arguments = *rest[:_TABLE_GRADS], *rest[_TABLE_GRADS + 1 :]
    table_grads = any(rest[_TABLE_GRADS : _TABLE_GRADS + 1])
    _fake_attention(*forward_arguments)
    q, k, v, cos, *_ = forward_arguments
    check_attention_gradients(grad_out, grad_lse, out, lse, q, v)
    return *attention_gradients(q, k, v), *table_gradients(cos, table_grads)


_ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, Tensor cos, Tensor sin, Tensor cu_seqlens, bool interleaved=False, {OPTIONS}"
)
_TABLE_GRADS = len(_ARGUMENTS.split(","))  # This is its place among the arguments that follow lse.

_backward_op = define(
    f"rotary_attention_backward({BACKWARD_ARGUMENTS}, {_ARGUMENTS}, bool table_grads=False, {SCORE_OPTIONS})"
    " -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_cos, Tensor grad_sin)",
    run=_backward,
    fake=_fake_backward,
)
define(
    f"rotary_attention({_ARGUMENTS}, {SCORE_OPTIONS}) -> (Tensor out, Tensor lse)",
    run=_attention,
    fake=_fake_attention,
    derivative=derivative_through(_backward_op),
    autocast_inputs=3,
)
