"""A flash kernel on the CPU that is as demanding and as careless as the real ones.

It asserts what they require or would misread, leaves NaN wherever they write nothing, and has their faults.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from math import e, inf, log2, nan

import torch

TILE = 128


@dataclass
class StrictKernel:
    empty_lse: float  # of a row that sees no key, and of a row of NaN
    reads_past_segments: bool
    backward_multiple: int = 8  # At other head sizes the backward gives wrong gradients, with no error.
    rounds_after_the_caps_factor: bool = False  # Version 2 does so with the scores' gradients.
    calls: deque = field(default_factory=lambda: deque(maxlen=10))

    def forward(self, q, k, v, offsets, k_offsets, max_q, max_k, scale, causal, left, right, softcap=0, slopes=None):
        self._check((q, k, v), offsets, k_offsets, max_q, max_k, slopes)
        factor = softcap or scale
        segments = self._segments(q, k, offsets, k_offsets, max_q, max_k, causal, left, right, slopes, factor)
        out, lse = torch.empty_like(q).fill_(nan), torch.full((q.shape[1], len(q)), nan, dtype=torch.float32)
        for rows, keys, visible, bias in segments:
            count = rows.stop - rows.start
            if keys.start == keys.stop:
                out[rows], lse[:, rows] = 0, self.empty_lse
                continue
            qs, ks, vs = self._tiles(q, rows, q), self._tiles(k, keys, q), self._tiles(v, keys, q)
            scores = (_capped(qs @ ks.mT, scale, softcap) + bias).masked_fill(~visible, -inf)
            top = scores.nan_to_num(-inf, inf, -inf).amax(2, keepdim=True)  # taken before the scale is applied
            top = top.masked_fill(top == -inf, 0)
            weights = ((scores - top) * factor).exp()
            total = weights.sum(2, keepdim=True)
            empty = (total == 0) | total.isnan()
            result = weights.to(q.dtype).float() @ vs / total.masked_fill(empty, 1)
            out[rows] = result[:, :count].transpose(0, 1)
            out[rows] += _overflows(scores, factor)[:, :count].T[..., None]
            lse[:, rows] = (top * factor + total.log()).masked_fill(empty, self.empty_lse)[:, :count, 0]
        return out, lse

    def backward(self, grad, q, k, v, out, lse, grads, offsets, k_offsets, max_q, max_k, scale, causal, left, right,
                 softcap=0, slopes=None):  # fmt: skip
        self._check((q, k, v, out, grad, *grads), offsets, k_offsets, max_q, max_k, slopes)
        factor = softcap or scale
        segments = self._segments(q, k, offsets, k_offsets, max_q, max_k, causal, left, right, slopes, factor)
        early, late = (scale / softcap, softcap) if softcap and self.rounds_after_the_caps_factor else (1, scale)
        assert lse.is_contiguous()
        assert (lse.dtype, lse.shape) == (torch.float32, (q.shape[1], len(q)))
        grad_q, grad_k, grad_v = (x.fill_(nan) for x in grads)
        for rows, keys, visible, bias in segments:
            qs, gs, ks, vs = (self._tiles(x, at, q) for x, at in ((q, rows), (grad, rows), (k, keys), (v, keys)))
            count, key_count = rows.stop - rows.start, keys.stop - keys.start
            row_lse, row_dot = qs.new_full((*qs.shape[:2], 1), inf), qs.new_zeros(*qs.shape[:2], 1)
            row_lse[:, :count, 0] = lse[:, rows]
            row_dot[:, :count, 0] = (grad[rows].float() * out[rows].float()).sum(2).T
            if self.empty_lse == -inf:
                row_lse.masked_fill_(row_lse == -inf, 0)
            scores = _capped(qs @ ks.mT, scale, softcap)
            weights = ((scores + bias).masked_fill(~visible, -inf) * factor - row_lse).exp()
            derivative = (1 - scores.square()) * early if softcap else 1
            grad_scores = (weights * (gs @ vs.mT - row_dot) * derivative).to(q.dtype).float()
            grad_q[rows] = (grad_scores @ ks * late)[:, :count].transpose(0, 1)
            for total, part in ((grad_k, grad_scores.mT @ qs * late), (grad_v, weights.to(q.dtype).float().mT @ gs)):
                total[keys] = part[:, :key_count].unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
        if q.shape[2] % self.backward_multiple:  # Tiles are wider than the heads, and spill into their neighbours.
            for x in grads:
                x[..., :4] += x[..., -4:].roll(1, 1)
        return grad_q, grad_k, grad_v

    def _check(self, tensors, offsets, k_offsets, max_q, max_k, slopes):
        q, k, *_ = tensors
        self.calls.append({"q": q, "offsets": offsets, "longest": max_q})
        assert q.dtype in (torch.float16, torch.bfloat16)
        assert q.shape[2] % 8 == 0
        assert q.shape[2] <= 256
        for x in tensors:
            assert (x.dtype, x.shape[2], x.stride(2)) == (q.dtype, q.shape[2], 1)
            assert x.data_ptr() % 16 == x.stride(0) % 8 == x.stride(1) % 8 == 0, "a misaligned load"
            assert 0 not in x.stride()
        for each, tokens in ((offsets, len(q)), (k_offsets, len(k))):
            assert each.dtype == torch.int32
            assert each.is_contiguous()
            assert 1 <= len(each) - 1 <= 65_535
            assert each.tolist() == sorted(each.tolist()), "a negative length"
            assert 0 <= each[0] <= each[-1] <= tokens, "an access out of bounds"
        if slopes is not None:
            assert (slopes.dtype, slopes.stride(-1)) == (torch.float32, 1)
            assert slopes.shape in ((q.shape[1],), (len(offsets) - 1, q.shape[1]))
        assert min(max_q, max_k) > 0
        if max_q == 1 and q.shape[1] > k.shape[1]:
            assert len(q) == len(offsets) - 1, "the decoding path assumes one query a segment"

    def _segments(self, q, k, offsets, k_offsets, max_q, max_k, causal, left, right, slopes, factor):
        """Each segment's rows and keys, as far as the launch grid reaches, and the mask and bias of its tiles."""
        left, right = (-1 if side >= max_k else side for side in (left, 0 if causal else right))
        is_causal = (left, right) == (-1, 0)
        if (left, right) not in ((-1, -1), (-1, 0)):
            left, right = (max_k if side < 0 else side for side in (left, right))
        spans = zip(pairwise(offsets.tolist()), pairwise(k_offsets.tolist()), strict=True)
        for index, ((start, end), (k_start, k_end)) in enumerate(spans):
            if start == end and k_start == k_end:
                continue
            rows = slice(start, min(end, start + _whole_tiles(max_q)))
            keys = slice(k_start, min(k_end, k_start + _whole_tiles(max_k)))
            key = torch.arange(_whole_tiles(keys.stop - k_start))
            distance = key - torch.arange(_whole_tiles(rows.stop - start))[:, None] - (k_end - k_start) + (end - start)
            visible = (key < k_end - k_start) & ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))
            bias = 0
            if slopes is not None:  # In a causal call, the key's index gives the same weights, and another lse.
                slope = slopes.expand(len(offsets) - 1, -1)[index, :, None, None] / factor
                bias = slope * key if is_causal else -slope * distance.abs()
            yield rows, keys, visible, bias

    def _tiles(self, x, rows, q):
        """`[q's heads, whole tiles, D]`, in float32."""
        tiles = x.new_zeros(_whole_tiles(rows.stop - rows.start), *x.shape[1:], dtype=torch.float32)
        loaded = x[rows.start : rows.start + len(tiles)] if self.reads_past_segments else x[rows]
        tiles[: len(loaded)] = loaded
        return tiles.repeat_interleave(q.shape[1] // x.shape[1], dim=1).transpose(0, 1)


def _capped(products, scale, softcap):
    """The scores, before their last factor: the cap if there is one, and otherwise the scale."""
    return (products * (scale / softcap)).tanh() if softcap else products


def _overflows(scores, factor):
    """NaN for a row whose softmax overflows on the way, and 0 for the others.

    From the last tile on, a fused multiply-add takes the rounded product of the largest score so far from an exact one.
    """
    tops = scores.nan_to_num(-inf, -inf, -inf).unflatten(2, (-1, TILE)).amax(3).flip(2).cummax(2).values
    factor = torch.tensor(factor * log2(e), dtype=torch.float32)
    return torch.where((tops.double() * factor.double() - tops * factor > 128).any(2), nan, 0)


def _whole_tiles(count):
    return -(-count // TILE) * TILE
