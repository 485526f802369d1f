"""A segment's bits depend on the segment alone: not on its place, its neighbours, or any thread."""

from concurrent.futures import ThreadPoolExecutor
from math import nan

import pytest
import torch

import vitops

WINDOWS = [None, (-1, 0), (90, 17)]


def draw(tokens, dtype, heads=2, key_heads=1, head_size=72):
    """q, k, v and the output's gradient."""
    generator = torch.Generator().manual_seed(tokens)
    counts = heads, key_heads, key_heads, heads
    return [torch.randn(tokens, count, head_size, generator=generator).to(dtype) for count in counts]


def results(tensors, offsets, window=None):
    """out, lse and the three gradients, each by token."""
    *inputs, upstream = tensors
    leaves = [x.detach().requires_grad_() for x in inputs]
    out, lse = vitops.varlen_attention(*leaves, torch.tensor(offsets), window=window, return_lse=True)
    return [out, lse.T, *torch.autograd.grad(out, leaves, upstream)]


def assert_same(these, those):
    assert [torch.equal(this, that) for this, that in zip(these, those, strict=True)] == [True] * len(these)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("length", [5, 67, 515])
def test_place_in_the_pack(length, window, dtype):
    segment = draw(length, dtype)
    alone = results(segment, [0, length], window)
    for before, after in ((3, 0), (130, 77)):
        packed = [torch.nn.functional.pad(x, (0, 0, 0, 0, before, after), value=nan) for x in segment]
        placed = results(packed, [0, 1, before, before + length, before + length + after], window)
        assert_same([x[before : before + length] for x in placed], alone)


# With one key head, more than one thread splits the long segment's backward pass.
@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("offsets", [[0, 40, 700, 703], list(range(0, 704, 11))], ids=["one long", "many short"])
def test_thread_count(offsets, window, dtype, set_threads):
    tensors = draw(703, dtype)
    set_threads(1)
    expected = results(tensors, offsets, window)
    for threads in (2, 7, 64):
        set_threads(threads)
        assert_same(results(tensors, offsets, window), expected)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_thread_count_where_sums_are_set_aside(window, isa, set_threads):
    tensors = draw(2200, torch.float32, head_size=8)
    set_threads(1)
    expected = results(tensors, [0, 2200], window)
    set_threads(7)
    assert_same(results(tensors, [0, 2200], window), expected)


@pytest.mark.parametrize("change", ["cap and slopes", "grid"])
def test_changed_scores(change, dtype, set_threads):
    def changed(tensors, offsets):
        *inputs, upstream = tensors
        leaves, offsets = [x.detach().requires_grad_() for x in inputs], torch.tensor(offsets)
        if change == "grid":
            out = vitops.grid_bias_attention(*leaves, offsets)
        else:
            out = vitops.varlen_attention(*leaves, offsets, softcap=2.0, alibi_slopes=torch.tensor([0.01, 0.3]))
        return [out, *torch.autograd.grad(out, leaves, upstream)]

    *inputs, upstream = draw(703, dtype)
    segment = [*inputs, *([upstream[..., :37].cos(), upstream[..., :19].sin()] if change == "grid" else []), upstream]
    set_threads(1)
    expected = changed(segment, [0, 703])
    set_threads(7)
    packed = [torch.nn.functional.pad(x, (0, 0, 0, 0, 5, 9), value=nan) for x in segment]
    assert_same([x[5:-9] for x in changed(packed, [0, 5, 708, 715])], expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_fused_rotary_is_rotary_then_attention(interleaved, dtype, set_threads):
    q, k, v, _ = draw(300, dtype, heads=4, key_heads=4)
    angles = torch.arange(300 * 36.0).view(300, 36)
    cos, sin, offsets = angles.cos(), angles.sin(), torch.tensor([0, 64, 300])
    fused = vitops.rotary_attention(q, k, v, cos, sin, offsets, interleaved=interleaved, return_lse=True)
    set_threads(3)
    q, k = vitops.rotary_qk(q, k, cos, sin, interleaved=interleaved)
    assert_same(vitops.varlen_attention(q, k, v, offsets, return_lse=True), fused)


def test_python_threads(loaded, set_threads):
    def run(tokens):
        with vitops.use_backend("cpu"):
            return results(draw(tokens, torch.bfloat16), [0, 30, tokens])

    set_threads(2)
    sizes = [200, 310, 47, 420] * 4
    expected = {tokens: run(tokens) for tokens in set(sizes)}
    with ThreadPoolExecutor(4) as pool:
        for tokens, result in zip(sizes, pool.map(run, sizes), strict=True):
            assert_same(result, expected[tokens])


def test_the_callers_floating_point_mode_is_kept(isa):
    results(draw(9, torch.float32), [0, 9])
    assert float.fromhex("0x1p-1022") / len(isa) > 0
