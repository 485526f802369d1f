"""flash-attn's attention with dropout, which our ops lack, through SDPA."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vitops._internals.torch import SDPA
from vitops.kernels.adapt.adapters import sign_and_size
from vitops.meta.attention import assert_offsets, check_attention, read_offsets
from vitops.ops.batches import check_batch, row_offsets


class Options(NamedTuple):
    """But for the first, these are `varlen_attention`'s."""

    dropout_p: float
    scale: float | None
    causal: bool
    window: Sequence[int]
    alibi_slopes: Tensor | None


def over_rows(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """q, k, v and the output are `[B, T, H, D]`."""
    check_batch(q, k, v)
    q, k, v = _autocast(q, k, v)
    _check_and_warn(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), row_offsets(q), row_offsets(k), options)
    return _equal_segments(q, k, v, options)


def over_segments(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, options: Options) -> Tensor:
    """q, k, v and the output are `[T, H, D]`."""
    q, k, v = _autocast(q, k, v)
    _check_and_warn(q, k, v, offsets, key_offsets, options)
    if options.alibi_slopes is not None:
        options = options._replace(alibi_slopes=options.alibi_slopes.expand(offsets.shape[0] - 1, -1))
    is_readable = not torch.compiler.is_compiling() and not torch.jit.is_tracing() and not q.is_meta
    return (_by_runs if is_readable else _under_one_mask)(q, k, v, offsets, key_offsets, options)


def _autocast(*xs: Tensor) -> list[Tensor]:
    device = xs[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return list(xs)
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in xs]


def _check_and_warn(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, options: Options) -> None:
    if not 0 <= options.dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and less than 1, got {options.dropout_p}")
    _, scale, causal, window, slopes = options
    check_attention(q, k, v, offsets, key_offsets, None, scale, causal, window, None, slopes)
    from vitops.compat._dropout_warning import warn

    warn()


def _by_runs(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, options: Options) -> Tensor:
    """Neighbouring segments of one shape share a call."""
    ends = read_offsets("cu_seqlens_q", offsets, len(q)), read_offsets("cu_seqlens_k", key_offsets, len(k))
    lengths = ([end - start for start, end in pairwise(each)] for each in ends)
    runs = [(len(list(run)), *shape) for shape, run in groupby(zip(*lengths, strict=True))]
    runs.append((1, len(q) - ends[0][-1], 0))  # The rows past the last offset see no key.

    def split(x: Tensor, side: int) -> list[Tensor]:
        # One split has one backward pass, where each slice would fill a whole gradient.
        sizes = [run[0] * run[side] for run in runs]
        pieces = x.split([*sizes, len(x) - sum(sizes)])
        return [piece.unflatten(0, (run[0], run[side])) for piece, run in zip(pieces, runs, strict=False)]

    outputs, first, slopes = [], 0, options.alibi_slopes
    for query, key, value in zip(split(q, 1), split(k, 2), split(v, 2), strict=True):
        own = options if slopes is None else options._replace(alibi_slopes=slopes[first : first + len(query)])
        outputs.append(_equal_segments(query, key, value, own).flatten(0, 1))
        first += len(query)
    return torch.cat(outputs)


def _equal_segments(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    queries, keys, slopes = q.shape[1], k.shape[1], options.alibi_slopes
    if q.numel() == 0 or keys == 0:
        return _zeros(q, k, v)
    # SDPA lines up a causal call's first query and key, where flash-attn lines up the last ones.
    left, right = _sides(options)
    if slopes is None and left < 0 and (right < 0 or (right == 0 and queries == keys)):
        return _sdpa(q, k, v, None, options)
    distance = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    slopes = None if slopes is None else slopes.reshape(-1, q.shape[2], 1, 1)
    return _masked(q, k, v, distance, _in_window(distance, options), slopes, options)


def _under_one_mask(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor, options: Options) -> Tensor:
    """A graph cannot read the offsets, so this forms the scores of the whole pack."""
    assert_offsets("cu_seqlens_q", offsets, q.shape[0])
    assert_offsets("cu_seqlens_k", key_offsets, k.shape[0])
    count = offsets.shape[0] - 1
    if count == 0 or q.shape[0] == 0 or k.shape[0] == 0:
        return _zeros(q[None], k[None], v[None])[0]
    (segment, place), (key_segment, key_place) = _places(q, offsets), _places(k, key_offsets)
    distance, slopes = key_place - place[:, None], options.alibi_slopes
    visible = _in_window(distance, options) & (segment[:, None] == key_segment) & (key_segment < count)
    slopes = None if slopes is None else slopes[segment.clamp(max=count - 1)].T[None, :, :, None]
    # Rows past the last offset may hold NaN, and zero times NaN is not zero.
    k, v = (x.masked_fill((key_segment == count)[:, None, None], 0) for x in (k, v))
    return _masked(q[None], k[None], v[None], distance, visible, slopes, options)[0]


def _places(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's segment, which is S past the last offset, and its place, counted from that segment's end."""
    rows, ends = torch.arange(x.shape[0], device=x.device), offsets.to(x.device, torch.int64).contiguous()
    segment = torch.searchsorted(ends, rows, right=True) - 1
    return segment, rows - ends[(segment + 1).clamp(max=ends.shape[0] - 1)]


def _sides(options: Options) -> tuple[int, int]:
    return options.window[0], 0 if options.causal else options.window[1]


def _in_window(distance: Tensor, options: Options) -> Tensor:
    left, right = _sides(options)
    visible = torch.ones_like(distance, dtype=torch.bool) if left < 0 else distance >= -left
    return visible if right < 0 else visible & (distance <= right)


def _masked(
    q: Tensor, k: Tensor, v: Tensor, distance: Tensor, visible: Tensor, slopes: Tensor | None, options: Options
) -> Tensor:
    """`distance` and `visible` are `[T, Tk]`, and `slopes` broadcast to `[B, H, T, Tk]`."""
    # Some of SDPA's kernels give NaN for a row that sees no key, so such a row sees all and is then cleared.
    is_blank = ~visible.any(1, keepdim=True)
    q, mask = q.masked_fill(is_blank[..., None], 0), visible | is_blank
    if slopes is None:
        return _sdpa(q, k, v, mask, options).masked_fill(is_blank[..., None], 0)
    # SDPA's kernels take a bias in q's dtype, and half precision would round the distances.
    wide = torch.promote_types(q.dtype, torch.float32)
    bias = torch.where(mask, -slopes.to(wide) * distance.abs(), -torch.inf)
    with torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False):
        out = _sdpa(q.to(wide), k.to(wide), v.to(wide), bias, options)
    return out.to(q.dtype).masked_fill(is_blank[..., None], 0)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    scale, group = options.scale, q.shape[2] // k.shape[2]
    if scale is not None and scale <= 0:  # SDPA's fused kernels get such a scale wrong.
        sign, scale = sign_and_size(scale)
        q = q * sign
    if group > 1:  # Under a mask, SDPA's fused kernels take no grouped heads.
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    is_causal = mask is None and _sides(options)[1] == 0
    out = SDPA(q, k, v, mask, options.dropout_p, is_causal, scale=scale)
    return out.transpose(1, 2).contiguous()


def _zeros(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The output where no query sees a key. The sums of nothing give each input a gradient of zeros."""
    return q.new_zeros(*q.shape[:3], v.shape[3]) + (q[:0].sum() + k[:0].sum() + v[:0].sum()).to(q.dtype)
