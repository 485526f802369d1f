"""How the kernels find their rows: safely, at any address, and without wasted work."""

from collections import Counter
from itertools import accumulate

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import vitops
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall
from vitops.kernels.choice import registry
from vitops.kernels.triton.interpreter import is_interpreted

DEVICE = "cpu" if is_interpreted() else "cuda"
pytestmark = pytest.mark.usefixtures("repairs")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, torch.float16)


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def results(q, k, v, cos, sin, grad_out, offsets):
    """out, lse by token, and the three gradients."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    with vitops.use_backend("triton"):
        out, lse = vitops.rotary_attention(*leaves, cos, sin, offsets, return_lse=True)
        return [out, lse.T, *torch.autograd.grad(out, leaves, grad_out)]


BAD_OFFSETS = [
    [0, 80, 160],
    [0, 60, 30, 80],
    [0, -1, 80],
    [30, 50],
    [0, 40, 80, 0, 0, 0],
    [-(2**31), 2**31 - 1, -(2**31), 2**31 - 1],
    [2**63 - 1, -(2**63), 2**32 + 5, 2**31],
    torch.randint(-20, 100, (90,), generator=torch.Generator().manual_seed(0)).tolist(),
]


@pytest.mark.parametrize("values", BAD_OFFSETS, ids=lambda values: str(values[:4]))
def test_bad_offsets_on_the_device_touch_nothing_outside_the_tensors(values):
    """The repaired interpreter raises on a stray access. On a GPU, a stray read shows as the NaN around each input."""
    backend = registry.find("triton")

    def fenced(*shape):
        return torch.full((3, *shape), torch.nan, dtype=torch.float16, device=DEVICE)[1].copy_(normal(*shape))

    q, k, v, short_k, table = *(fenced(80, 1, 16) for _ in range(3)), fenced(70, 1, 16), fenced(80, 8)
    bad = torch.tensor(values, dtype=torch.int32 if max(values) < 2**31 else torch.int64, device=DEVICE)
    good = torch.tensor([0] * (len(values) - 1) + [80], device=DEVICE)
    fused = RotaryAttentionCall(q, k, v, bad, bad, None, 0.25, (-1, -1), table, table, False)
    backend.rotary_attention(fused)
    for offsets, k_offsets in ((bad, bad.flip(0)), (good, bad)):
        fields = q, short_k, short_k, offsets, k_offsets, None, 0.25, (75, -1)
        out, lse = backend.attention(AttentionCall(*fields))
        grad_q, _, _ = backend.attention_backward(AttentionBackwardCall(*fields, out, lse, v, None))
    assert out.isfinite().all()  # with good query offsets, every row is written
    assert grad_q.isfinite().all()


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["tokens", "heads", "channels"])
def test_elements_further_apart_than_32_bits_reach(dim):
    shape = (70, 3, 8)
    strides = [24, 8, 1]
    strides[dim] = 2**31 // (shape[dim] - 1) + 2**11
    q = normal(*shape)
    cos, sin = normal(2, 70, 4)
    # 4 GB of addresses, of which a few pages are touched.
    spread = torch.empty_strided(shape, strides, dtype=torch.float16, device=DEVICE).copy_(q)
    offsets = offsets_of([2, 68])
    for got, expected in zip(
        results(spread, spread, spread, cos, sin, spread, offsets), results(q, q, q, cos, sin, q, offsets), strict=True
    ):
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("length", [50, 140])
def test_a_segment_gets_the_same_bits_wherever_it_sits(length):
    inputs = [*normal(3, 37 + length + 9, 1, 16), *normal(2, 37 + length + 9, 8), normal(37 + length + 9, 1, 16)]
    rows = slice(37, 37 + length)
    packed = results(*inputs, offsets_of([30, 0, 7, length, 9]))
    alone = results(*[x[rows].clone() for x in inputs], offsets_of([length]))
    for got, expected in zip(packed, alone, strict=True):
        assert torch.equal(got[rows], expected)


@pytest.fixture
def traffic(repairs, monkeypatch):
    """For a fused forward: how many loads it issues, and how many elements they read, by dtype."""
    if not is_interpreted():
        pytest.skip("needs TRITON_INTERPRET=1")
    load = InterpreterBuilder.create_masked_load

    def measure(lengths):
        loads, elements = Counter(), Counter()

        def counted(self, pointers, mask, *rest):
            loads[pointers.get_element_ty().name] += 1
            elements[pointers.get_element_ty().name] += int(mask.data.sum())
            return load(self, pointers, mask, *rest)

        tokens = sum(lengths)
        with monkeypatch.context() as patches, vitops.use_backend("triton"):
            patches.setattr(InterpreterBuilder, "create_masked_load", counted)
            vitops.rotary_attention(*normal(3, tokens, 1, 80), *normal(2, tokens, 40).float(), offsets_of(lengths))
        return loads, elements

    return measure


def test_windows_that_straddle_tiles_are_read_once(traffic):
    lengths = [24, 64, 64, 40, 64, 12]
    _, elements = traffic(lengths)
    assert elements["fp16"] == 3 * sum(lengths) * 80
    assert elements["fp32"] == 2 * sum(lengths) * 40


@pytest.mark.parametrize("at", [1, 3], ids=["in the middle", "at the end"])
def test_a_run_of_empty_segments_is_searched_and_not_walked(traffic, at):
    lengths = [24, 64, 40]
    plain, _ = traffic(lengths)
    padded, _ = traffic([*lengths[:at], *[0] * 30_000, *lengths[at:]])
    assert padded["fp16"] == plain["fp16"]
    assert padded["int32"] < 2 * plain["int32"]
