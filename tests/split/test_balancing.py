"""Sharing parts between ranks, and filling pieces."""

from hypothesis import strategies as st

from tests.support import drawn
from tools.split_bench import mixed_input
from vitops.integrations.transformers.split.balancing import pieces_of, shares


def busiest(costs, ranks):
    return max(sum(costs[index] for index in share) for share in shares(costs, ranks))


def test_every_part_goes_to_one_rank():
    @drawn.for_all(st.lists(st.integers(1, 12) | st.integers(1, 10**15), max_size=40), st.integers(1, 9), examples=200)
    def _(costs, ranks):
        found = shares(costs, ranks)
        assert len(found) == ranks
        assert sorted(index for share in found for index in share) == list(range(len(costs)))
        assert all(share == sorted(share) for share in found)
        assert busiest(costs, ranks) * ranks <= sum(costs) + (ranks - 1) * max(costs, default=0)


def test_it_does_better_than_largest_first():
    assert busiest([3, 3, 2, 2, 2], 2) == 6


def test_the_frames_of_a_clip_stay_together():
    assert shares([5] * 7, 3) == [[0, 1, 2], [3, 4], [5, 6]]


def test_a_mixed_input_is_near_the_lower_bound():
    costs = [size * (60_000 + size) for frames, size in mixed_input(128, seed=0) for _ in range(frames)]
    assert busiest(costs, 64) <= 1.05 * max(sum(costs) / 64, *costs)


def test_pieces():
    patches = [4, 4, 20, 4, 4, 4]
    assert pieces_of(range(6), patches, 8, may_skip=False) == [[0, 1], [2], [3, 4], [5]]
    assert pieces_of([0, 3, 4], patches, None, may_skip=True) == [[0, 3, 4]]
    assert pieces_of([0, 3, 4], patches, None, may_skip=False) == [[0], [3, 4]]
    assert pieces_of([], patches, 8, may_skip=True) == []
