"""Which parts go to which rank, and into which piece. Every rank works the same answer out, in integers."""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence


def shares(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """The rising indices of each rank's parts, chosen so that the busiest rank has little more than it must."""
    held: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for cost in sorted(costs, reverse=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        held[rank].append(cost)
    ranked = [[0, *reversed(each)] for each in held]
    _relieve_the_busiest(ranked)
    # Parts of one cost are dealt out in order, so a rank's frames of a clip are neighbours.
    waiting = defaultdict(list)
    for index, cost in reversed(list(enumerate(costs))):
        waiting[cost].append(index)
    return [sorted(waiting[cost].pop() for cost in each[1:]) for each in ranked]


def _relieve_the_busiest(ranked: list[list[int]]) -> None:
    """Swap a part of the busiest rank for a cheaper one, or for the 0 that starts each list, while that helps."""
    loads = sorted((sum(each), rank) for rank, each in enumerate(ranked))
    for _ in range(4 * len(ranked)):
        most, busiest = loads[-1]
        if 100 * most * len(loads) <= 101 * sum(load for load, _ in loads):  # The last hundredth is not worth the time.
            break
        swaps = (
            (place, _best_swap(ranked[busiest], ranked[rank], most - load)) for place, (load, rank) in enumerate(loads)
        )
        place, swap = next(((place, swap) for place, swap in swaps if swap), (0, None))
        if swap is None:
            break
        (load, rank), (given, taken) = loads.pop(place), swap
        loads.pop()
        for each, total, lost, gained in ((busiest, most, given, taken), (rank, load, taken, given)):
            if lost:
                ranked[each].remove(lost)
            if gained:
                insort(ranked[each], gained)
            insort(loads, (total - lost + gained, each))


def _best_swap(busiest: list[int], other: list[int], gap: int) -> tuple[int, int] | None:
    """The two costs whose difference is nearest to half of `gap`, if any lies within it."""
    candidates = []
    for given in set(busiest):
        place = bisect_left(other, given - gap // 2)
        candidates += [(given, taken) for taken in other[max(place - 1, 0) : place + 1] if 0 < given - taken < gap]
    return min(candidates, key=lambda swap: (abs(2 * (swap[0] - swap[1]) - gap), swap), default=None)


def pieces_of(indices: Sequence[int], patches: Sequence[int], limit: int | None, *, may_skip: bool) -> list[list[int]]:
    """Fill pieces in order, up to `limit` patches. Without `may_skip`, a piece holds only neighbours."""
    pieces: list[list[int]] = []
    size = 0
    for index in indices:
        size += patches[index]
        if not pieces or (limit is not None and size > limit) or not (may_skip or pieces[-1][-1] == index - 1):
            pieces.append([])
            size = patches[index]
        pieces[-1].append(index)
    return pieces
