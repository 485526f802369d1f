"""`cached_attention`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from vitops.kernels import cached, dispatch
from vitops.kernels.calls import AttentionCall
from vitops.kernels.choice import registry
from vitops.kernels.cpu import abi
from vitops.meta import cached as meta
from vitops.meta.attention import check_scale_is_a_number
from vitops.ops.attention import checked_call
from vitops.ops.autograd import Derivative
from vitops.ops.library import define


def cached_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | None,
    starts: Tensor | None = None,
    *,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Attention of a few new queries over a cache that already holds their keys. It has no backward pass.

    Args:
        q: `[B, T, H, D]`.
        k_cache: `[B, L, Hk, D]`, where Hk divides H, with any strides.
        v_cache: `[B, L, Hk, Dv]`.
        lengths: `[B]`. Row b sees the keys from `starts[b]` up to `lengths[b]`. None is L for every row.
        starts: `[B]`, such as the widths of left padding. None is 0.
        scale: of the scores; `D ** -0.5` by default.
        window: `(left, right)`: how far a query sees, inclusive; -1 is open. The last query lines up with the last key.
        softcap: each scaled score s becomes `softcap * tanh(s / softcap)`. 0 is none.
        causal: a query sees no later key, which matters only if T > 1.

    Returns:
        `[B, T, H, Dv]`, with zeros for a query that sees no key.
    """
    check_scale_is_a_number(scale, softcap)
    out: Tensor = torch.ops.vitops.cached_attention.default(
        q, k_cache, v_cache, lengths, starts, scale, causal, window, softcap
    )
    return out


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    starts: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
) -> Tensor:
    meta.check_cached(q, k, v, lengths, starts, scale, causal, window, softcap)
    cached.check_values(k, lengths, starts)
    if cached.suits_our_kernel(q, k, v):
        registry.note_own_kernel("cpu")
        left, right = (min(side, k.shape[1] + q.shape[1]) for side in window) if window else (-1, -1)
        return abi.cached_attention(q, k, v, lengths, starts, scale, (left, 0 if causal else right), softcap)
    segments = cached.as_segments(q, k, v, lengths, starts)
    call = checked_call(AttentionCall, *segments, scale=scale, causal=causal, window=window, softcap=softcap)
    return dispatch.attention(call)[0].view(*q.shape[:3], v.shape[3])


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    meta.check_cached(q, k, v, *rest)
    return meta.cached_output(q, v)


def _no_gradients(*grads: Any) -> NoReturn:
    raise NotImplementedError(
        "cached_attention is for inference, and has no backward pass: call it under torch.no_grad(), "
        "and train with varlen_attention"
    )


define(
    "cached_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? lengths, Tensor? starts=None, "
    "float? scale=None, bool causal=False, int[2]? window=None, float? softcap=None) -> Tensor",
    run=_attention,
    fake=_fake_attention,
    derivative=Derivative(lambda arguments, out, wanted: {}, _no_gradients),
    autocast_inputs=3,
)
