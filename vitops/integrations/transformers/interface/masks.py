"""Reads a dense mask as segments and a window, if that is what it is.

Going by the values serves every way in which a model builds or edits its mask, and leaves the mask as stock has it.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from vitops._internals.torch import version_of
from vitops.kernels.known_offsets import known_offsets


@dataclass(frozen=True)
class Packing:
    """Places count through the whole batch. None stands for all of them."""

    queries: Tensor | None
    keys: Tensor | None
    offsets: Tensor
    key_offsets: Tensor
    window: tuple[int, int]
    # By row, the queries that follow no pattern: those on padding, under a causal mask or a window.
    strays: dict[int, Tensor]


@dataclass
class _Reading:
    packing: Packing | None
    stamp: tuple[int | None, ...]
    readers: set[int] = field(default_factory=set)


_readings = WeakIdKeyDictionary()


def packing_of(mask: Tensor, shape: tuple[int, int, int], reader: nn.Module) -> Packing | None:
    """`shape` is the rows, queries and keys. A pass reads its mask once: a module that comes again starts a new one."""
    reading, stamp = _readings.get(mask), (version_of(mask), *shape)
    if reading is None or reading.stamp != stamp or id(reader) in reading.readers:
        with torch.inference_mode(False), torch.no_grad():  # a later pass may save these for its backward
            reading = _readings[mask] = _Reading(_read(mask, shape), stamp)
    reading.readers.add(id(reader))
    return reading.packing  # type: ignore[no-any-return]


def _read(mask: Tensor, shape: tuple[int, int, int]) -> Packing | None:
    rows, queries, keys = shape
    if mask.dim() != 4 or mask.shape[0] not in (1, rows) or mask.shape[1:] not in ((1, 1, keys), (1, queries, keys)):
        return None
    is_additive = mask.is_floating_point()
    visible = (mask == 0 if is_additive else mask)[:, 0]
    if is_additive and not (visible | (mask[:, 0] <= torch.finfo(mask.dtype).min)).all():
        return None
    visible = visible.view(torch.uint8)  # whose reductions are several times as fast
    kept = visible.amax(1)
    if torch.equal(visible.amin(1), kept):
        visible = visible[:, :1]

    # From here on, keys are numbered with those that no query sees left out.
    numbers = kept.cumsum(1, dtype=torch.int32)[:, None]
    count, end = visible.sum(2, dtype=torch.int32), (visible * numbers).amax(2)
    start = keys - (visible * (keys + 1 - numbers)).amax(2)
    if not ((end - start == count) | (count == 0)).all():
        return None
    kept = kept.bool().expand(rows, -1)
    earlier = (kept.sum(1).cumsum(0) - kept.sum(1))[:, None]
    start, end, sees = (x.expand(rows, queries) for x in (start + earlier, end + earlier, count > 0))
    if not sees.any():
        return None

    # Queries stand at the end of the keys, or in a static cache at the end of those that are filled.
    shifts = {keys - queries, 0, int(kept.any(0).nonzero()[-1]) + 1 - queries}
    for shift in (None, *sorted(shift for shift in shifts if 0 <= shift <= keys - queries)):
        is_packed = sees if shift is None else sees & kept[:, shift : shift + queries]
        if found := _fit(start[is_packed], end[is_packed], int(kept.sum())):
            # Terms that hide every key leave a query's weights equal. False ones give zeros.
            is_stray = ~is_packed & (sees | is_additive)
            strays = {row: is_stray[row].nonzero()[:, 0] for row in is_stray.any(1).nonzero()[:, 0].tolist()}
            return Packing(_places(is_packed), _places(kept), *found, strays)
    return None


def _fit(start: Tensor, end: Tensor, keys: int) -> tuple[Tensor, Tensor, tuple[int, int]] | None:
    """The offsets and the window under which each query sees the keys from its `start` up to its `end`."""
    if not len(start):
        return None
    opens = F.pad(start[1:] >= end[:-1], (1, 0), value=True)
    offsets, key_offsets = (
        F.pad(opens.nonzero()[:, 0], (0, 1), value=len(start)),
        F.pad(start[opens], (0, 1), value=keys),
    )
    segment = opens.cumsum(0) - 1
    first, past = key_offsets[segment], key_offsets[segment + 1]
    own = past - offsets[segment + 1] + torch.arange(len(start), device=start.device)
    left = -1 if torch.equal(start, first) else max(int((own - start).max()), 0)
    right = -1 if torch.equal(end, past) else max(int((end - 1 - own).max()), 0)
    is_start_right = left < 0 or torch.equal(start, first.maximum(own - left))
    is_end_right = right < 0 or torch.equal(end, past.minimum(own + right + 1))
    if key_offsets[0] != 0 or not is_start_right or not is_end_right:
        return None
    return (
        known_offsets(offsets.tolist(), start.device),
        known_offsets(key_offsets.tolist(), start.device),
        (left, right),
    )


def _places(is_kept: Tensor) -> Tensor | None:
    return None if is_kept.all() else is_kept.flatten().nonzero()[:, 0]
