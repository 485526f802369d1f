"""flash-attn 2's function for decoding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vitops.compat import _attention, _rotary
from vitops.kernels import cached
from vitops.meta.cached import check_cached
from vitops.meta.checks import check_alike, check_shape
from vitops.meta.scores import check_slopes
from vitops.ops.attention import varlen_attention
from vitops.ops.cached_attention import cached_attention


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """q is `[B, T, H, D]`. `k` and `v` are rotated and written into the caches at `cache_seqlens`, and then seen too.

    As in flash-attn, the result has no gradient. A call that raises has written nothing.
    """
    if block_table is not None:
        raise NotImplementedError("vitops has no paged cache, so block_table must be None")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k and v must be given together, and with cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin must be given together, and with k and v")
    options = _attention._ours(softmax_scale, causal, window_size, softcap, alibi_slopes)
    slopes, rows = options.pop("alibi_slopes"), q.shape[0]
    lengths: Any = cache_seqlens
    if lengths is not None and not isinstance(lengths, Tensor):
        lengths = torch.full((rows,), lengths, dtype=torch.int32, device=q.device)
    with torch.no_grad():
        # As in flash-attn, the caches may have more rows than q.
        keys, values = (x[:rows] if cache_batch_idx is None else x[cache_batch_idx] for x in (k_cache, v_cache))
        check_cached(q, keys, values, lengths, cache_leftpad, **options)
        if slopes is not None:
            check_slopes(q.flatten(0, 1), q.new_empty(rows + 1), slopes)
        if k is not None and v is not None:
            for name, new, cache in (("k", k, keys), ("v", v, values)):
                check_alike(name, new, "q", q)
                check_shape(name, new, (rows, *k.shape[1:2], *cache.shape[2:]))
            cached.check_values(keys, lengths, cache_leftpad)
            cached.check_values(keys, lengths + k.shape[1], None)
            if rotary_cos is not None and rotary_sin is not None:
                k = _rotary.apply_rotary_emb(k, rotary_cos, rotary_sin, rotary_interleaved, seqlen_offsets=lengths)
                # With no mask, flash-attn gives all of a row's queries the first one's position.
                is_in_order = causal or any(0 <= side < keys.shape[1] for side in window_size)
                turned = q if is_in_order else q.flatten(1, 2)[:, None]
                turned = _rotary.apply_rotary_emb(
                    turned, rotary_cos, rotary_sin, rotary_interleaved, seqlen_offsets=lengths
                )
                q = turned.view(q.shape)
            own_rows = torch.arange(rows, device=q.device)[:, None]
            places = lengths.to(q.device)[:, None] + torch.arange(k.shape[1], device=q.device)
            keys[own_rows, places], values[own_rows, places] = k, v
            if cache_batch_idx is not None:  # `keys` and `values` are then copies.
                k_cache[cache_batch_idx[:, None], places], v_cache[cache_batch_idx[:, None], places] = k, v
            lengths = lengths + k.shape[1]
        if slopes is None and not return_softmax_lse:
            return cached_attention(q, keys, values, lengths, cache_leftpad, **options)
        return _as_segments(q, keys, values, lengths, cache_leftpad, slopes, return_softmax_lse, options)


def _as_segments(
    q: Tensor, k: Tensor, v: Tensor, lengths: Any, starts: Any, slopes: Any, return_lse: bool, options: dict[str, Any]
) -> Any:
    """For what `cached_attention` lacks. Each row is two segments."""
    cached.check_values(k, lengths, starts)
    slopes = slopes.repeat_interleave(2, 0) if slopes is not None and slopes.dim() == 2 else slopes
    segments = cached.as_segments(q, k, v, lengths, starts)
    out, lse = varlen_attention(*segments, return_lse=True, alibi_slopes=slopes, **options)
    out, lse = out.view(*q.shape[:3], v.shape[3]), lse.view(q.shape[2], *q.shape[:2]).transpose(0, 1)
    return _attention._with_lse(out, lse)[:2] if return_lse else out
