"""`varlen_attention` and its backward op."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor

from vitops.kernels import dispatch
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, offsets_within
from vitops.kernels.known_offsets import bounds, known
from vitops.meta import attention as meta
from vitops.meta.checks import compute_dtype
from vitops.ops.autograd import Derivative
from vitops.ops.library import define

Call = TypeVar("Call", bound=AttentionCall)


@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = ...,
    *,
    max_seqlen: int | Tensor | None = ...,
    scale: float | None = ...,
    causal: bool = ...,
    window: Sequence[int] | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def varlen_attention(*args: Any, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(*args: Any, return_lse: bool, **options: Any) -> Any: ...
def varlen_attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    max_seqlen: int | Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] | None = None,
    return_lse: bool = False,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each segment of a packed sequence.

    Args:
        q: `[T, H, D]`.
        k: `[Tk, Hk, D]`, where Hk divides H.
        v: `[Tk, Hk, Dv]`.
        cu_seqlens: `[S + 1]` offsets of the segments, from 0. Rows past the last one give zeros.
        cu_seqlens_k: offsets into k and v, where they differ from q's.
        max_seqlen: the longest segment, as a hint for flash kernels. A tensor is dropped unread.
        scale: of the scores; `D ** -0.5` by default.
        causal: a query sees no later key. The last query lines up with the last key.
        window: `(left, right)`: how far a query sees, inclusive; -1 is open.
        return_lse: also return each row's log-sum-exp, `[H, T]`, as a natural logarithm.
        softcap: each scaled score s becomes `softcap * tanh(s / softcap)`. 0 is none.
        alibi_slopes: `[H]` or `[S, H]`. After the cap, a score loses its slope times the distance from query to key.

    Returns:
        `out`, `[T, H, Dv]`, or `(out, lse)`.
    """
    meta.check_scale_is_a_number(scale, softcap)
    hint = None if torch.compiler.is_compiling() else usable_hint(max_seqlen)
    results: tuple[Tensor, Tensor] = torch.ops.vitops.varlen_attention.default(
        q, k, v, cu_seqlens, cu_seqlens_k, hint, scale, causal, window, softcap, alibi_slopes
    )
    return results if return_lse else results[0]


def usable_hint(max_seqlen: int | Tensor | None) -> int | None:
    """Drop a hint that would cost a device sync to read.

    Traced code must not call this: merely passing an int makes Dynamo guard on its value (torch 2.11).
    """
    return None if isinstance(max_seqlen, Tensor) else max_seqlen


def checked_call(
    kind: Callable[..., Call],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    **own_fields: Any,
) -> Call:
    """A call of `kind`, from `varlen_attention`'s real arguments and the fields that only that kind has."""
    meta.check_attention(q, k, v, cu_seqlens, cu_seqlens_k, max_seqlen, scale, causal, window, softcap, alibi_slopes)
    tokens, _, head_size = q.shape
    found = known(cu_seqlens)
    if found or cu_seqlens.is_cpu:
        offsets_within("cu_seqlens", cu_seqlens, tokens)
    if cu_seqlens_k is not None and found and (keys := known(cu_seqlens_k)) and keys.values == found.values:
        cu_seqlens_k = None if k.shape[0] == tokens else cu_seqlens_k
    if cu_seqlens_k is None:
        cu_seqlens_k, max_seqlen = cu_seqlens, limits.longest if (limits := bounds(cu_seqlens)) else max_seqlen
    elif cu_seqlens_k.is_cpu or known(cu_seqlens_k):
        offsets_within("cu_seqlens_k", cu_seqlens_k, k.shape[0])
    if q.is_cuda and (cu_seqlens.is_cpu or cu_seqlens_k.is_cpu) and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"a CUDA graph cannot follow cu_seqlens on the CPU: move them to {q.device} before capture")
    left = right = -1
    if window is not None:
        # A side that reaches past every key is open. This also keeps kernels' sums from overflowing.
        left, right = (side if side < max(tokens, k.shape[0]) else -1 for side in window)
    scale = head_size**-0.5 if scale is None else scale
    if softcap:
        own_fields["softcap"] = softcap
    if alibi_slopes is not None:
        own_fields["alibi_slopes"] = alibi_slopes.to(compute_dtype(q.dtype)).expand(len(cu_seqlens) - 1, -1)
    return kind(q, k, v, cu_seqlens, cu_seqlens_k, max_seqlen, scale, (left, 0 if causal else right), **own_fields)


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    return dispatch.attention(checked_call(AttentionCall, *arguments))


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    meta.check_attention(q, k, v, *rest)
    return meta.attention_outputs(q, v)


def _backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    call = checked_call(AttentionBackwardCall, q, k, v, *rest, out=out, lse=lse, grad_out=grad_out, grad_lse=grad_lse)
    meta.check_attention_gradients(grad_out, grad_lse, out, lse, q, v)
    return dispatch.attention_backward(call)


def _fake_backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    meta.check_attention(q, k, v, *rest)
    meta.check_attention_gradients(grad_out, grad_lse, out, lse, q, v)
    return meta.attention_gradients(q, k, v)


def derivative_through(backward_op: Any) -> Derivative:
    """For an attention op whose backward op takes the output gradients, the outputs, then the op's arguments."""

    def save(arguments: dict[str, Any], outputs: tuple[Tensor, Tensor], wanted: set[str]) -> dict[str, Any]:
        if "alibi_slopes" in wanted:
            raise NotImplementedError("alibi_slopes get no gradient, and these require one: detach them")
        tables = {"table_grads": True} if wanted & {"cos", "sin"} else {}
        return {"out": outputs[0], "lse": outputs[1], **arguments, **tables}

    def gradients(grad_out: Tensor | None, grad_lse: Tensor | None, out: Tensor, **saved: Any) -> Any:
        return backward_op(torch.zeros_like(out) if grad_out is None else grad_out, grad_lse, out, **saved)

    return Derivative(save, gradients)


BACKWARD_ARGUMENTS = "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse"
OPTIONS = "SymInt? max_seqlen=None, float? scale=None, bool causal=False, int[2]? window=None"
SCORE_OPTIONS = "float? softcap=None, Tensor? alibi_slopes=None"
_ARGUMENTS = f"Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, Tensor? cu_seqlens_k=None, {OPTIONS}, {SCORE_OPTIONS}"

_backward_op = define(
    f"varlen_attention_backward({BACKWARD_ARGUMENTS}, {_ARGUMENTS}) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v)",
    run=_backward,
    fake=_fake_backward,
)
define(
    f"varlen_attention({_ARGUMENTS}) -> (Tensor out, Tensor lse)",
    run=_attention,
    fake=_fake_attention,
    derivative=derivative_through(_backward_op),
    autocast_inputs=3,
)
