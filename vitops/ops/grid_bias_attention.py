"""`grid_bias_attention` and its backward op."""

from typing import Any

import torch
from torch import Tensor

from vitops.kernels import dispatch
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, offsets_within
from vitops.kernels.known_offsets import known
from vitops.meta import attention as meta
from vitops.meta.scores import check_grid_bias, check_grid_fits
from vitops.ops.attention import BACKWARD_ARGUMENTS, Call, checked_call, derivative_through
from vitops.ops.library import define


def grid_bias_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    row_bias: Tensor,
    column_bias: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """`varlen_attention` with a bias that is a sum of two small tables, as in SAM. The bias is never built.

    After the scale, the score of query t for its segment's key j gains
    `row_bias[t, h, j // C] + column_bias[t, h, j % C]`.

    Args:
        q: `[T, H, D]`.
        k: `[T, Hk, D]`, where Hk divides H.
        v: `[T, Hk, Dv]`.
        row_bias: `[T, H, R]`, in q's dtype. -inf, in either table, hides a key.
        column_bias: `[T, H, C]`.
        cu_seqlens: `[S + 1]` offsets of the segments, from 0. A segment has at most R * C tokens.
        scale: of the scores; `D ** -0.5` by default.
    """
    meta.check_scale_is_a_number(scale)
    out: Tensor = torch.ops.vitops.grid_bias_attention.default(q, k, v, row_bias, column_bias, cu_seqlens, scale)[0]
    return out


def _checked_call(
    kind: type[Call],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    row_bias: Tensor,
    column_bias: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    **fields: Any,
) -> Call:
    call = checked_call(kind, q, k, v, cu_seqlens, scale=scale, row_bias=row_bias, column_bias=column_bias, **fields)
    check_grid_bias(q, row_bias, column_bias)
    if cu_seqlens.is_cpu or known(cu_seqlens):
        check_grid_fits(offsets_within("cu_seqlens", cu_seqlens, len(q)), row_bias, column_bias)
    return call


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    return dispatch.attention(_checked_call(AttentionCall, *arguments))


def _fake_attention(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor, cu_seqlens: Tensor, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    meta.check_attention(q, k, v, cu_seqlens, scale=scale)
    check_grid_bias(q, rows, columns)
    return meta.attention_outputs(q, v)


def _backward(grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    call = _checked_call(AttentionBackwardCall, *rest, out=out, lse=lse, grad_out=grad_out, grad_lse=grad_lse)
    meta.check_attention_gradients(grad_out, grad_lse, out, lse, call.q, call.v)
    return dispatch.attention_backward(call)


def _fake_backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    _fake_attention(*rest)
    meta.check_attention_gradients(grad_out, grad_lse, out, lse, rest[0], rest[2])
    return meta.attention_gradients(*rest[:5])


_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor row_bias, Tensor column_bias, Tensor cu_seqlens, float? scale=None"

_backward_op = define(
    f"grid_bias_attention_backward({BACKWARD_ARGUMENTS}, {_ARGUMENTS})"
    " -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_row_bias, Tensor grad_column_bias)",
    run=_backward,
    fake=_fake_backward,
)
define(
    f"grid_bias_attention({_ARGUMENTS}) -> (Tensor out, Tensor lse)",
    run=_attention,
    fake=_fake_attention,
    derivative=derivative_through(_backward_op),
    autocast_inputs=5,
)
