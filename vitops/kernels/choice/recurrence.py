"""How often each shape of segments has come, for a kernel that pays a high price to meet a new one."""

from collections import Counter
from collections.abc import Hashable

import torch

from vitops.kernels.calls import AttentionCall
from vitops.kernels.known_offsets import Known

MAX_RUNS = 8
# One pass through a deep tower, with its recomputation, makes fewer calls than this.
CALLS = 128
_MAX_SHAPES = 4096

_counts: Counter[Hashable] = Counter()


def _shapes(call: AttentionCall, offsets: Known) -> set[Hashable]:
    return {(call.device, call.dtype, call.q.shape[1:], run) for run in offsets.runs}


def count(call: AttentionCall, offsets: Known) -> None:
    if len(offsets.runs) > MAX_RUNS:
        return
    if len(_counts) >= _MAX_SHAPES:
        for shape in [shape for shape, calls in list(_counts.items()) if calls < CALLS] or list(_counts):
            del _counts[shape]
    for shape in _shapes(call, offsets):
        _counts[shape] += 1
        if _counts[shape] == CALLS:
            offsets.choices.clear()


def has_recurred(call: AttentionCall, offsets: Known) -> bool:
    # Under deterministic algorithms, the calls that came before must not change the bits of this one.
    if torch.are_deterministic_algorithms_enabled():
        return False
    return offsets.is_replayed or all(_counts[shape] >= CALLS for shape in _shapes(call, offsets))
