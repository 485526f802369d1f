"""flash-attn 2's attention functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vitops.compat import _dropout
from vitops.ops.attention import varlen_attention
from vitops.ops.batches import batch_attention


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k and v are `[T, H, D]`. The longest lengths are not needed, so a wrong one does no harm."""
    if block_table is not None:
        raise NotImplementedError("vitops has no block_table, so it must be None")
    _check_determinism(q, deterministic)
    options = _ours(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if dropout_p:
        dropping = _with_dropout(dropout_p, return_attn_probs, **options)
        return _dropout.over_segments(q, k, v, cu_seqlens_q, cu_seqlens_k, dropping)
    key_offsets = None if cu_seqlens_k is cu_seqlens_q and k.shape[0] == q.shape[0] else cu_seqlens_k
    out, lse = varlen_attention(q, k, v, cu_seqlens_q, key_offsets, return_lse=True, **options)
    return _with_lse(out, lse) if return_attn_probs else out


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[T, 2, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, "T", "2", "H", "D")
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[T, 3, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, "T", "3", "H", "D")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are `[B, T, H, D]`."""
    _check_determinism(q, deterministic)
    options = _ours(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if dropout_p:
        return _dropout.over_rows(q, k, v, _with_dropout(dropout_p, return_attn_probs, **options))
    out, lse = batch_attention(q, k, v, **options)
    return _with_lse(out, lse) if return_attn_probs else out


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[B, T, 2, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, "B", "T", "2", "H", "D")
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[B, T, 3, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, "B", "T", "3", "H", "D")
    return flash_attn_func(q, k, v, *options)


def _ours(scale: Any, causal: bool, window: Sequence[int], softcap: Any, slopes: Tensor | None) -> dict[str, Any]:
    """flash-attn reads a tensor as a number, a negative side or cap as none, and gives the slopes no gradient."""
    scale, softcap = (x.item() if isinstance(x, Tensor) else x for x in (scale, softcap))
    return {
        "scale": scale,
        "causal": causal,
        "window": [max(side, -1) for side in window],
        "softcap": None if softcap is None or softcap <= 0 else softcap,
        "alibi_slopes": None if slopes is None else slopes.detach(),
    }


def _with_dropout(dropout_p: float, return_attn_probs: bool, softcap: float | None, **rest: Any) -> _dropout.Options:
    if softcap is not None:
        raise NotImplementedError(f"as in flash-attn, softcap={softcap} needs dropout_p=0, got {dropout_p}")
    if return_attn_probs:
        raise NotImplementedError(
            f"SDPA does not show what it drops, so return_attn_probs=True needs dropout_p=0, got {dropout_p}"
        )
    return _dropout.Options(dropout_p, **rest)


def _unpacked(name: str, x: Tensor, *dims: str) -> tuple[Tensor, ...]:
    if x.dim() != len(dims) or x.shape[-3] != int(dims[-3]):
        raise ValueError(f"{name} must be [{', '.join(dims)}], got shape {list(x.shape)}")
    return x.unbind(-3)


def _check_determinism(q: Tensor, deterministic: bool) -> None:
    if deterministic and not q.is_cpu and not torch.are_deterministic_algorithms_enabled():
        raise NotImplementedError("off a CPU, deterministic=True also needs torch.use_deterministic_algorithms(True)")


def _with_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Without dropout, flash-attn too gives no probabilities. It marks a row that sees no key by +inf."""
    return out, lse.masked_fill(lse.isneginf(), torch.inf), out.new_empty(0)
