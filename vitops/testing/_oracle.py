"""What results are judged against: the formulas in float64, and PyTorch's own path in the dtype under test.

Nothing here shares code with a backend. Gradients come from autograd.
"""

from collections import defaultdict
from itertools import accumulate
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor


def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Each pair of channels as a complex number, times cos + i sin; in at least float32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    pairs = cos.shape[-1]
    real = 2 * torch.arange(pairs) if interleaved else torch.arange(pairs)
    imaginary = real + (1 if interleaved else pairs)
    out = x.to(dtype, copy=True)
    turn = torch.complex(cos.to(dtype), sin.to(dtype)).unsqueeze(-2)
    turned = torch.complex(out[..., real], out[..., imaginary]) * turn
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out.to(x.dtype)


def visible(q_length: int, k_length: int, causal: bool, window: tuple[int, int] | None) -> Tensor:
    """Which keys each query of one segment sees."""
    left, right = window or (-1, -1)
    mask = torch.ones(q_length, k_length, dtype=torch.bool)
    diagonal = k_length - q_length
    if causal:
        mask = mask.tril(diagonal)
    if right >= 0:
        mask = mask.tril(diagonal + min(right, q_length + k_length))
    if left >= 0:
        mask = mask.triu(diagonal - min(left, q_length + k_length))
    return mask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: tuple[int, ...],
    k_lengths: tuple[int, ...],
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    *,
    softcap: float | None = None,
    slopes: Tensor | None = None,
    tables: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`(out, lse)`: by the formula for float64 inputs, and through SDPA for any other dtype.

    SDPA has no soft cap, and trains a bias in float32 alone. There its formula stands in, with float32 scores.
    It runs on the CPU, so that the yardstick is the same whichever kernel SDPA would pick on a GPU.
    """
    device, (q, k, v) = q.device, (x.cpu() for x in (q, k, v))
    scale = q.shape[2] ** -0.5 if scale is None else scale
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    lse = q.new_full(q.shape[:2], -inf, dtype=wide)

    starts_by_shape = defaultdict(list)
    ends = zip(lengths, k_lengths, accumulate(lengths), accumulate(k_lengths), strict=True)
    for segment, (q_length, k_length, q_end, k_end) in enumerate(ends):
        starts_by_shape[q_length, k_length].append((q_end - q_length, k_end - k_length, segment))
    for (q_length, k_length), starts in starts_by_shape.items():
        mask = visible(q_length, k_length, causal, window)
        seeing = mask.any(1).nonzero()[:, 0]
        if len(seeing) == 0:
            continue
        mask = mask[seeing]
        q_starts, k_starts, segments = torch.tensor(starts).unsqueeze(2).unbind(1)
        rows, keys = q_starts + seeing, k_starts + torch.arange(k_length)
        qs, ks, vs = q[rows].transpose(1, 2), k[keys].transpose(1, 2), v[keys].transpose(1, 2)
        scores = qs.to(wide) @ ks.to(wide).mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if slopes is not None:
            distance = (seeing[:, None] + k_length - q_length - torch.arange(k_length)).abs()
            scores = scores - slopes.to("cpu", wide).expand(len(lengths), -1)[segments[:, 0], :, None, None] * distance
        if tables is not None:
            by_row, by_column = (table.cpu()[rows].transpose(1, 2) for table in tables)
            bias = (by_row[..., :, None] + by_column[..., None, :]).flatten(-2)[..., :k_length]
            scores = scores + bias
        scores = scores.masked_fill(~mask, -inf)
        sees_none = (scores == -inf).all(-1, keepdim=True)
        scores = scores.masked_fill(sees_none, 0)
        if q.dtype == torch.float32 and tables is not None:
            result = _sdpa(qs, ks, vs, bias.masked_fill(sees_none, 0), scale).masked_fill(sees_none, 0)
        elif q.dtype == torch.float64:
            result = scores.softmax(-1).masked_fill(sees_none, 0) @ vs
        elif softcap or slopes is not None or tables is not None:
            result = _as_sdpa_would(scores, vs).masked_fill(sees_none, 0)
        else:
            result = _sdpa(qs, ks, vs, None if mask.all() else mask, scale)
        totals = scores.logsumexp(-1).masked_fill(sees_none[..., 0], -inf)
        out[rows], lse[rows] = result.transpose(1, 2), totals.transpose(1, 2)
    return out.to(device), lse.T.to(device)


def _as_sdpa_would(scores: Tensor, v: Tensor) -> Tensor:
    """The weights are rounded to v's dtype, and the softmax's derivative is taken from the rounded output."""
    weights = scores.softmax(-1).detach() * (scores - scores.detach()).nan_to_num(0).exp()
    out, total = weights.to(v.dtype) @ v, weights.sum(-1, keepdim=True)
    return out - (out.detach() * (total - total.detach())).to(v.dtype)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if scale <= 0:  # which SDPA's kernels get wrong
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    # With unequal head sizes SDPA leaves its kernels and works in float32: not the same dtype any more.
    v_size = v.shape[-1]
    width = -(-max(q.shape[-1], v_size) // 8) * 8
    q, k, v = (F.pad(x, (0, width - x.shape[-1])).contiguous() for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)[..., :v_size]
