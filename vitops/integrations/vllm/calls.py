"""vLLM's calls in the terms of our ops. Nothing here reads a value, so all of it traces."""

import torch
from einops import rearrange
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, *, scale: float) -> Tensor:
    """Attention on `[B, T, H, D]`, as vLLM's SDPA path has it: every row is cut at the same offsets, or is whole."""
    if cu_seqlens is not None:
        return _attend_per_row(q, k, v, _without_zero_padding(cu_seqlens), None, None, scale)
    rows = torch.arange(q.shape[0] + 1, dtype=torch.int32, device=q.device)
    k_offsets = None if k.shape[1] == q.shape[1] else rows * k.shape[1]
    return _attend_through_batch(q, k, v, rows * q.shape[1], k_offsets, None, scale)


def _attend_through_batch(q: Tensor, k: Tensor, v: Tensor, *arguments: object) -> Tensor:
    out: Tensor = torch.ops.vitops.varlen_attention.default(*[x.flatten(0, 1) for x in (q, k, v)], *arguments)[0]
    return out.view(q.shape)


def _attend_per_row(q: Tensor, k: Tensor, v: Tensor, *arguments: object) -> Tensor:
    rows_as_heads = [rearrange(x, "row token head d -> token (row head) d") for x in (q, k, v)]
    out: Tensor = torch.ops.vitops.varlen_attention.default(*rows_as_heads, *arguments)[0]
    return rearrange(out, "token (row head) d -> row token head d", head=q.shape[2]).contiguous()


def _without_zero_padding(cu_seqlens: Tensor) -> Tensor:
    """Turn the zeros that fill a CUDA graph's buffer into empty segments. Any other fall is left for the op to name."""
    return torch.where(cu_seqlens == 0, cu_seqlens.cummax(0).values, cu_seqlens)


def has_row_per_token(x: Tensor, table: Tensor) -> bool:
    """Whether a rotary table fits `x`. vLLM's paths disagree on one that does not: some cut it, some broadcast it."""
    return 2 <= table.dim() < x.dim() and table.shape[-2] == x.shape[-3]
