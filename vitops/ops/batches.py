"""Attention over a batch whose rows are its segments."""

from typing import Any

import torch
from torch import Tensor

from vitops.kernels.known_offsets import home_of_offsets, known_offsets
from vitops.ops.attention import varlen_attention


def batch_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """q, k, v and the output are `[B, T, H, D]`, and lse is `[B, H, T]`."""
    check_batch(q, k, v)
    offsets = row_offsets(q), None if k.shape[1] == q.shape[1] else row_offsets(k)
    out, lse = varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, return_lse=True, **options)
    return out.view(*q.shape[:3], v.shape[3]), lse.view(q.shape[2], *q.shape[:2]).transpose(0, 1)


def check_batch(q: Tensor, k: Tensor, v: Tensor) -> None:
    if any(x.dim() != 4 or x.shape[0] != q.shape[0] for x in (q, k, v)) or k.shape[1] != v.shape[1]:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must be [B, T, H, D], with one B, and one T for k and v, got {shapes}")


def row_offsets(x: Tensor) -> Tensor:
    """Of the rows of `[B, T, ...]`."""
    rows, tokens = x.shape[:2]
    is_plain = not torch.compiler.is_compiling() and type(x) is Tensor and not torch.jit.is_tracing()
    if is_plain and isinstance(rows * tokens, int) and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return known_offsets([row * tokens for row in range(rows + 1)], home_of_offsets(x.device))
    return torch.arange(rows + 1, dtype=torch.int32, device=x.device) * tokens
