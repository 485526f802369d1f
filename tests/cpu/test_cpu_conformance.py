"""The contract, against float64, on each instruction set."""

from math import inf, nan

import pytest
import torch

import vitops
from vitops.testing import CASES
from vitops.testing import _oracle as oracle
from vitops.testing._attention_case import AttentionCase
from vitops.testing._grid_bias_case import GridBiasCase

# The cuts that only this backend has. A panel holds about 250 to 500 keys at a head size of 80, and fewer at 300.
PANELS = (
    AttentionCase("several panels", (530,), (700,), head_size=80, heads=2, k_heads=1, lse_grad=True),
    AttentionCase("several panels, window", (650,), head_size=80, heads=1, window=(170, 45), pairs=40),
    AttentionCase("a panel of one block", (140,), (290,), head_size=300, v_size=90, heads=1, causal=True),
    AttentionCase("keys that no query sees", (9, 40), (300, 90), window=(14, 0), tail=2),
    AttentionCase("few keys over two panels", (90,), (200,), head_size=300, heads=1, lse_grad=True),
    AttentionCase("several pieces", (2300,), (70,), heads=1),
    AttentionCase("several panels, changed", (200,), (700,), head_size=80, k_heads=1, softcap=4.0, slopes="by head"),
    GridBiasCase("several panels, grid", (330,), head_size=300, v_size=8, k_heads=1, grid=(19, 18), lse_grad=True),
    GridBiasCase("few keys over two panels, grid", (200,), head_size=300, heads=1, grid=(17, 12), hides=True),
)


@pytest.mark.parametrize("case", [case for case in CASES + PANELS if not case.large], ids=lambda case: case.name)
def test_case(case, dtype, shared_oracle):
    case.check("cpu", dtype)
    case.check("cpu", dtype, backward=True)


# Their float64 oracle takes seconds.
@pytest.mark.parametrize("case", [case for case in CASES if case.large], ids=lambda case: case.name)
@pytest.mark.parametrize("each", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
def test_large_case(case, each, loaded, shared_oracle):
    case.check("cpu", each)
    case.check("cpu", each, backward=True)


def test_lse_is_accurate_in_every_dtype(dtype):
    q, k, v = torch.randn(3, 200, 2, 80, generator=torch.Generator().manual_seed(0)).to(dtype)
    _, lse = vitops.varlen_attention(q, k, v, torch.tensor([0, 3, 200]), return_lse=True)
    _, exact = oracle.attention(q.double(), k.double(), v.double(), (3, 197), (3, 197))
    assert (lse - exact).abs().max() < 1e-5


@pytest.mark.parametrize("scale", [1e-300, 1e-37, -1e-30, 1e6, -1e30])
def test_extreme_scales(scale, dtype):
    q, k, v = torch.randn(3, 40, 2, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    out = vitops.varlen_attention(q, k, v, torch.tensor([0, 40]), scale=scale, causal=True)
    exact, _ = oracle.attention(q.double(), k.double(), v.double(), (40,), (40,), scale, causal=True)
    torch.testing.assert_close(out, exact.to(dtype), rtol=0, atol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("softcap", [1e-30, 1e-3, 1.0, 1e30])
@pytest.mark.parametrize("scale", [0.0, 1e-37, -1e-9, 0.3, 1e30])
def test_extreme_caps(scale, softcap, isa):
    q, k, v = torch.randn(3, 40, 2, 8, generator=torch.Generator().manual_seed(0))
    out, lse = vitops.varlen_attention(q, k, v, torch.tensor([0, 40]), scale=scale, softcap=softcap, return_lse=True)
    exact = oracle.attention(q.double(), k.double(), v.double(), (40,), (40,), scale, softcap=softcap)
    torch.testing.assert_close(lse.double(), exact[1], rtol=1e-6, atol=1e-6)
    if min(softcap, scale) < 1e30:  # There float32 cannot tell which score is the highest.
        torch.testing.assert_close(out.double(), exact[0], rtol=0, atol=2e-6)


@pytest.mark.parametrize("bad", [nan, inf])
def test_a_bad_key_is_not_hidden(bad, dtype):
    q, k, v = torch.ones(3, 150, 1, 8, dtype=dtype)
    k[7, 0, 3] = bad
    out, lse = vitops.varlen_attention(q, k, v, torch.tensor([0, 150]), return_lse=True)
    assert out.isnan().all()
    assert not lse.isfinite().any()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("factor", [1.0, 1.5, 0.3])
def test_every_half_precision_number_converts_as_in_pytorch(half, factor, isa):
    """A rotation by (factor, 0) is one product and one rounding. Times 1.5, half of all numbers are ties."""
    numbers = torch.arange(-(2**15), 2**15).short().view(half).view(-1, 1, 32)
    x = torch.cat([numbers, torch.zeros_like(numbers)], dim=2)
    cos = torch.full((len(x), 32), factor)
    result = vitops.rotary(x, cos, torch.zeros_like(cos))[..., :32]
    subnormal = torch.finfo(torch.float32).tiny if isa == "avx512_bf16" else 0  # which its conversion flushes
    torch.testing.assert_close(result, (numbers.float() * factor).to(half), rtol=0, atol=subnormal, equal_nan=True)
