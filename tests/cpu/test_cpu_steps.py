"""The kernels of a decoding step, on every instruction set: attention over a cache, and products of a few tokens."""

import pytest
import torch
import torch.nn.functional as F

import vitops
from tests.cpu.test_cpu_linear import multiplier  # noqa: F401
from tests.support.caches import assert_near, exact, random_cache
from vitops.kernels import int8
from vitops.kernels.cpu import abi
from vitops.kernels.linear import ACTIVATIONS
from vitops.meta.int8 import Operands

# Queries, heads, key heads, places, head size and value size: each kind of remainder, and several pieces of keys.
CACHES = [(1, 9, 3, 700, 64), (1, 1, 1, 1, 1), (3, 4, 4, 37, 80, 24), (16, 8, 1, 300, 5, 3), (2, 14, 2, 513, 130)]
OPTIONS = [{}, {"causal": True, "scale": -0.1}, {"window": (260, 1), "softcap": 1.5}, {"window": (0, 0)}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("sizes", CACHES, ids=str)
def test_cached_attention_reads_no_key_outside_its_range(dtype, sizes, options):
    (q, k, v), places = random_cache(4, *sizes, dtype=dtype), sizes[3]
    lengths, starts = torch.tensor([[places, places // 2, 1, places], [0, places // 7, 1, places - 1]])
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        for x in (k, v):
            x[row, :start], x[row, length:] = torch.nan, torch.nan
    out = vitops.cached_attention(q, k, v, lengths, starts.int(), **options)
    assert_near(out, exact(q, k, v, lengths, starts, **options))


def test_a_row_has_the_same_bits_alone_and_on_any_threads(dtype, set_threads):
    q, k, v = random_cache(3, 1, 8, 2, 3000, 64, dtype=dtype)
    set_threads(1)
    together = vitops.cached_attention(q, k, v, None)
    set_threads(3)
    assert torch.equal(vitops.cached_attention(q[1:2], k[1:2].contiguous(), v[1:2], None), together[1:2])


def test_a_nan_reaches_the_heads_that_see_it_and_huge_scores_do_no_harm(dtype):
    q, k, v = random_cache(1, 1, 4, 2, 600, 32, dtype=dtype)
    assert_near(vitops.cached_attention(q, k, v, None, scale=1e20), exact(q, k, v, scale=1e20))
    k[0, 300, 1, 5] = torch.nan
    assert vitops.cached_attention(q, k, v, None).isnan().all(-1).flatten().tolist() == [False, False, True, True]


@pytest.mark.parametrize("kind", ["bools", "lowest", "bias", "float32"])
def test_a_mask_is_read_as_sdpa_reads_it(dtype, kind):
    q, k, v = random_cache(2, 3, 4, 2, 600, 16, dtype=dtype)
    noise = torch.randn(2, 4 if kind == "bias" else 1, 3, 600, generator=torch.Generator().manual_seed(0))
    seen = noise > -0.5
    seen[0, :, :, :300], seen[1, :, 2] = False, False
    hidden = torch.finfo(dtype).min if kind == "lowest" else -torch.inf
    mask = (
        seen if kind == "bools" else torch.where(seen, noise, hidden).to(torch.float32 if kind == "float32" else dtype)
    )
    out = abi.cached_attention(q, k, v, None, None, 0.25, (-1, -1), None, mask.expand(2, 4, 3, 600).transpose(1, 2))
    doubles = [x.double().transpose(1, 2) for x in (q, k, v)]
    right = F.scaled_dot_product_attention(*doubles, mask if kind == "bools" else mask.double(), enable_gqa=True)
    # Beside float16's lowest number, float32 keeps a score to 2^-8.
    rows = 2 if kind == "lowest" and dtype == torch.float16 else 3
    assert_near(out[:, :rows], right.transpose(1, 2)[:, :rows])


@pytest.mark.parametrize("bad", [([21], [0]), ([5], [6]), ([5], [-1])], ids=str)
def test_the_kernel_checks_its_ranges_again(isa, bad):
    with pytest.raises(ValueError, match="must"):
        abi.cached_attention(
            *random_cache(1, 1, 2, 2, 20, 8, dtype=torch.float32), *torch.tensor(bad), 1, (-1, -1), None
        )


@pytest.mark.parametrize("sizes", [(1, 1), (7, 5), (33, 16), (576, 97), (1601, 40)], ids=str)
def test_float_products(dtype, isa, sizes, set_threads):
    if isa == "portable":
        pytest.skip("there is no such kernel here")
    generator, (inputs, outputs) = torch.Generator().manual_seed(0), sizes
    x, weight, (bias, *residual) = (
        F.pad(torch.randn(*shape, generator=generator), (1, 1), value=torch.nan).to(dtype)[:, 1:-1]
        for shape in ((16, inputs), (outputs, inputs), (17, outputs))
    )
    weight /= inputs**0.5
    for rows, name in enumerate([None, *ACTIVATIONS] * 3 + [None], start=1):
        set_threads(rows % 3 + 1)
        added = torch.stack(residual[:rows]) if rows % 2 else None
        right = F.linear(x[:rows].double(), weight.double(), bias.double())
        right = (ACTIVATIONS[name](right) if name else right) + (0 if added is None else added)
        assert_near(abi.linear(x[:rows], weight, bias, name, added), right)


@pytest.mark.parametrize("channels", [16, 40, 576, 3420])
def test_int8_products_have_the_bits_of_a_long_call(dtype, multiplier, channels):  # noqa: F811
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 37, channels, generator=generator)
    (codes, scales), x, bias = int8.round_weight(weight), x.to(dtype), weight[:, 0].to(dtype).contiguous()
    together = abi.int8_linear(Operands(*abi.round_rows(x), codes, scales, bias, dtype))
    for rows in (*range(1, 18), 37):
        assert torch.equal(abi.linear_of_few(x[:rows], codes, bias, scales, channels), together[:rows])
