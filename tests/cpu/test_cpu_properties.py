"""Drawn shapes and drawn offsets, on each instruction set. The sanitizers run these too."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import strategies as st

from tests.support import drawn
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall
from vitops.kernels.cpu import abi
from vitops.testing import _oracle as oracle
from vitops.testing._accuracy import assert_accurate

TOKENS = 70
EDGES = [-(2**63), -(2**31), -1, TOKENS + 1, 2**31 - 1, 2**32, 2**32 + 5, 2**63 - 1]


def test_attention(dtype, shared_oracle):
    @drawn.for_all(drawn.attention_cases())
    def _(case):
        case.check("cpu", dtype)
        case.check("cpu", dtype, backward=True)


def test_changed_scores(dtype, shared_oracle):
    @drawn.for_all(drawn.changed_cases())
    def _(case):
        case.check("cpu", dtype)
        case.check("cpu", dtype, backward=True)


def test_rotary(dtype, shared_oracle):
    @drawn.for_all(drawn.rotary_cases())
    def _(case):
        case.check("cpu", dtype)
        case.check("cpu", dtype, backward=True)


@st.composite
def offsets(draw, count):
    """Good offsets, of which up to two are then spoiled."""
    values = [0, *sorted(draw(st.lists(st.integers(0, TOKENS), min_size=count, max_size=count)))]
    for _ in range(draw(st.integers(0, 2))):
        values[draw(st.integers(0, count))] = draw(st.integers(0, TOKENS) | st.sampled_from(EDGES))
    return torch.tensor(values).to(draw(st.sampled_from([torch.int32, torch.int64])))


def is_good(tensor):
    values = tensor.tolist()
    return values[0] == 0 and values == sorted(values) and values[-1] <= TOKENS


def test_any_offsets_given_straight_to_the_library_are_refused_or_served(dtype):
    x = torch.randn(TOKENS, 2, 9, generator=torch.Generator().manual_seed(0)).to(dtype)
    ones, lse = torch.ones(TOKENS, 4), torch.zeros(2, TOKENS)
    pairs_of_offsets = st.integers(1, 5).flatmap(lambda count: st.tuples(offsets(count), offsets(count)))

    def refused_unless(good):
        return nullcontext() if good else pytest.raises(ValueError, match="cu_seqlens")

    @drawn.for_all(pairs_of_offsets, st.tuples(drawn.sides, drawn.sides))
    def _(given, window):
        fields, good = (x, x, x, *given, None, 0.3, window), all(map(is_good, given))
        with refused_unless(good):
            out, _ = abi.attention(AttentionCall(*fields))
            lengths = [tuple(each.diff().tolist()) for each in given]
            exact, pytorch = (
                oracle.attention(*[each] * 3, *lengths, 0.3, window=window)[0] for each in (x.double(), x)
            )
            assert_accurate("out", out, exact, pytorch)
        with refused_unless(good):
            abi.attention_backward(AttentionBackwardCall(*fields, x, lse, x, lse))
        with refused_unless(is_good(given[0])):
            abi.rotary_attention(RotaryAttentionCall(x, x, x, given[0], given[0], None, 0.3, window, ones, ones, False))
