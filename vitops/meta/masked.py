"""Arguments and outputs of `masked_attention`, whose q, k and v are `[B, H, T, D]`, and of `segment_attention`."""

from typing import Any

import torch
from torch import Tensor

from vitops.meta.attention import check_attention, check_scale
from vitops.meta.checks import check_alike, check_device, check_float
from vitops.meta.scores import check_softcap


def check_masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> None:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    fit = len(q_shape) == len(k_shape) == len(v_shape) == 4 and k_shape[:3] == v_shape[:3] and k_shape[1] != 0
    if not fit or q_shape[0] != k_shape[0] or q_shape[3] != k_shape[3] or q_shape[1] % k_shape[1] != 0:
        raise ValueError(
            "q, k and v must be [B, H, T, D], [B, Hk, Tk, D] and [B, Hk, Tk, Dv], where Hk divides H, "
            f"got {list(q_shape)}, {list(k_shape)} and {list(v_shape)}"
        )
    check_float("q", q)
    check_alike("k", k, "q", q)
    check_alike("v", v, "q", q)
    check_scale(scale)
    check_softcap(softcap)
    if softcap and (mask is None or mask.dtype == torch.bool):
        raise ValueError("softcap needs a mask of floats: without one, call varlen_attention")
    if mask is None:
        return
    if is_causal:
        raise ValueError("is_causal cannot be given with a mask")
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise TypeError(f"mask must be bool, float32 or q's dtype, {q.dtype}, got {mask.dtype}")
    check_device("mask", mask, "q", q)
    scores = *q_shape[:3], k_shape[2]
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if not 2 <= mask.dim() <= 4 or any(size != wanted and size != 1 for size, wanted in sizes):
        raise ValueError(f"mask must have 2 to 4 dimensions and broadcast to {list(scores)}, got {list(mask.shape)}")


def is_fused_by_sdpa(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Otherwise SDPA on a CPU works its formula out step by step."""
    return q.shape[-1] == v.shape[-1] and q.stride(-1) == 1 and k.stride(-1) == 1 and v.stride(-1) == 1


def sdpa_output(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Uninitialised, with the strides that SDPA gives, since the caller may take a view of it."""
    return torch.empty_like(q) if is_fused_by_sdpa(q, k, v) else q.new_empty(*q.shape[:-1], v.shape[-1])


def masked_output(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, is_causal: Any = False, scale: Any = None, softcap: Any = None
) -> Tensor:
    """Under a soft cap it is laid out token by token, as eager attention returns it."""
    if softcap:
        return torch.empty_permuted((*q.shape[:3], v.shape[3]), (0, 2, 1, 3), dtype=q.dtype, device=q.device)
    return sdpa_output(q, k, v)


def check_segments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    scale: float | None = None,
    *rest: Any,
) -> None:
    check_attention(q, k, v, cu_seqlens, cu_seqlens_k, scale=scale)
