"""Reads a dense mask as padding, segments and a window, if that is what it is.

A mask is read from its values in every call, so it does not matter how a model builds it, or when it edits it.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops.kernels.known_offsets import known_offsets

# A mask is read in pieces of this many values, which bounds the memory and keeps the work in the cache.
_PIECE = 1 << 18


class Packing(NamedTuple):
    """A mask as the arguments of `varlen_attention`. Indices count through the whole batch, and None takes all."""

    queries: Tensor | None
    keys: Tensor | None
    offsets: Tensor
    key_offsets: Tensor
    window: tuple[int, int] = (-1, -1)
    # `[B, T]`, true for a query that follows no pattern, such as one on padding under a causal mask.
    irregular: Tensor | None = None


def real_keys(mask: Tensor) -> Tensor | None:
    """`[B, Tk]`, if a mask of `[B, 1, T, Tk]` only hides the same keys from every query of a row."""
    if mask.shape[2] > 1 and mask.stride(2):
        values = _numeric(mask)
        if not torch.equal(values[:, :, 0], values[:, :, -1]) or not torch.equal(values.amin(2), values.amax(2)):
            return None
    return _visible(mask[:, 0, 0])


def padding(real: Tensor, queries: int) -> Packing | None:
    """The packing under which each row's queries see its real keys. It is None if a row has none."""
    counts = real.sum(1).tolist()
    if not all(counts):
        return None
    offsets = [row * queries for row in range(len(counts) + 1)], [0, *accumulate(counts)]
    return Packing(None, _indices(real), known_offsets(offsets[0], real.device), known_offsets(offsets[1], real.device))


def likely_irregular(mask: Tensor) -> float:
    """The share of the queries that `packing_of` will find no pattern for, guessed from a few values of each."""
    rows, _, queries, keys = mask.shape
    if not 1 < queries <= keys:
        return 0
    # A query on padding does not see itself. It stands at the start of the keys, or at their end.
    samples = torch.stack([mask.diagonal(0, 2, 3), mask.diagonal(keys - queries, 2, 3), mask[..., 0]])
    *sees_itself, sees_first = samples == 0 if mask.is_floating_point() else samples
    # One window cannot fit rows that are padded on the right by different amounts. Hidden floats still give weights.
    is_irregular = torch.where(sees_first, rows > 1, mask.is_floating_point()) & ~(sees_itself[0] | sees_itself[1])
    return int(is_irregular.sum()) / is_irregular.numel()


def packing_of(mask: Tensor, rows: int, queries: int) -> Packing | None:
    """Read any mask of `[B, 1, T, Tk]`, in which B and T may be 1."""
    keys = mask.shape[3]
    kept = _numeric(mask).amax(2)[:, 0]
    kept = kept == 0 if mask.is_floating_point() else kept.bool()
    # From here on, the keys that no query sees are left out of the numbering.
    numbers = kept.cumsum(1, dtype=torch.int16 if keys < 2**15 - 1 else torch.int32)[:, None]
    spans = []
    for piece in mask[:, 0].split(max(_PIECE // kept.numel(), 1), dim=1):
        if (visible := _visible(piece)) is None:
            return None
        ones = visible.to(numbers.dtype)
        first = keys - (ones * (keys + 1 - numbers)).amax(2)
        spans.append(torch.stack([ones.sum(2, dtype=ones.dtype), first, (ones * numbers).amax(2)]))
    count, start, end = torch.cat(spans, dim=2).expand(3, rows, queries)
    sees, kept = count > 0, kept.expand(rows, -1)
    if not sees.any() or not torch.equal((end - start).clamp(min=0), count):
        return None
    earlier = (kept.sum(1).cumsum(0) - kept.sum(1))[:, None]
    start, end = start + earlier, end + earlier

    # Queries stand at the end of the keys, or in a static cache at the end of those that are filled.
    shifts = {keys - queries, 0, int(kept.any(0).nonzero()[-1]) + 1 - queries}
    for shift in (None, *sorted(shift for shift in shifts if 0 <= shift <= keys - queries)):
        is_packed = sees if shift is None else sees & kept[:, shift : shift + queries]
        if found := _fit(start[is_packed], end[is_packed], int(kept.sum())):
            # A query that sees no key gets zeros under a mask of bools, and may get equal weights under one of floats.
            irregular = ~is_packed & (sees | mask.is_floating_point())
            return Packing(_indices(is_packed), _indices(kept), *found, irregular if irregular.any() else None)
    return None


def _numeric(mask: Tensor) -> Tensor:
    # Reductions over bytes are several times as fast as those over bools.
    return mask if mask.is_floating_point() else mask.view(torch.uint8)


def _visible(mask: Tensor) -> Tensor | None:
    """The mask as bools. It is None for a bias, which weighs keys and does not just hide them."""
    if not mask.is_floating_point():
        return mask
    visible = mask == 0
    return visible if (visible | (mask <= torch.finfo(mask.dtype).min)).view(torch.uint8).amin() else None


def _fit(start: Tensor, end: Tensor, keys: int) -> tuple[Tensor, Tensor, tuple[int, int]] | None:
    """The offsets and the window under which each query sees the keys from its `start` up to its `end`."""
    if not len(start):
        return None
    opens = F.pad(start[1:] >= end[:-1], (1, 0), value=True)
    offsets = F.pad(opens.nonzero()[:, 0], (0, 1), value=len(start))
    key_offsets = F.pad(start[opens], (0, 1), value=keys)
    segment = opens.cumsum(0) - 1
    first, past = key_offsets[segment], key_offsets[segment + 1]
    diagonal = past - offsets[segment + 1] + torch.arange(len(start), device=start.device)
    left = -1 if torch.equal(start, first) else max(int((diagonal - start).max()), 0)
    right = -1 if torch.equal(end, past) else max(int((end - 1 - diagonal).max()), 0)
    does_start_fit = left < 0 or torch.equal(start, first.maximum(diagonal - left))
    does_end_fit = right < 0 or torch.equal(end, past.minimum(diagonal + right + 1))
    if key_offsets[0] != 0 or not does_start_fit or not does_end_fit:
        return None
    queries, key_ends = (known_offsets(each.tolist(), start.device) for each in (offsets, key_offsets))
    return queries, key_ends, (left, right)


def _indices(is_kept: Tensor) -> Tensor | None:
    return None if is_kept.all() else is_kept.flatten().nonzero()[:, 0]
