"""`cached_attention` on each backend, and `compat.flash_attn_with_kvcache`."""

import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import vitops
from tests.support.caches import assert_near, exact, random_cache
from tests.support.packs import DEVICE
from vitops.compat import flash_attn_with_kvcache


def cache(queries=2, dtype=torch.float32):
    return random_cache(3, queries, 4, 2, 30, 16, dtype=dtype, device=DEVICE)


def numbers(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (4, 1), "softcap": 2.0, "scale": 0.5}], ids=str)
@pytest.mark.parametrize("queries", [1, 5, 20])
@pytest.mark.parametrize("backend", ["default", "sdpa", "reference", "strided", "float64"])
def test_every_route_gives_the_formula(backend, queries, options):
    (q, k, v), lengths, starts = (
        cache(queries, torch.float64 if backend == "float64" else torch.float32),
        numbers(30, 9, 4),
        numbers(0, 2, 4),
    )
    k[1, 9:], v[1, :2], k[2] = torch.nan, torch.nan, torch.nan
    k = k.mT.contiguous().mT if backend == "strided" else k
    if backend == "sdpa" and "softcap" in options:
        options = {"window": options["window"]}
    with vitops.use_backend(backend) if backend in ("sdpa", "reference") else torch.no_grad():
        out = vitops.cached_attention(q, k, v, lengths, starts, **options)
    assert out.is_contiguous()
    assert_near(out, exact(q, k, v, lengths, starts, **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": torch.tensor([30, 31, 0])}, "the cache's length, 30, got 0 and 31 in row 1"),
        ({"starts": torch.tensor([0, 0, -1])}, "got -1 and 30 in row 2"),
        ({"lengths": torch.tensor([3, 3, 3]), "starts": torch.tensor([4, 0, 0])}, "got 4 and 3 in row 0"),
        ({"lengths": torch.ones(3)}, "lengths must be int32 or int64"),
        ({"lengths": torch.tensor([3])}, "lengths must have shape [3], got [1]"),
        ({"q": torch.ones(3, 1, 3, 16)}, "where Hk divides H, got [3, 1, 3, 16]"),
        ({"q": torch.ones(3, 1, 4, 16).half()}, "k_cache must have q's dtype"),
        ({"window": (-2, 0)}, "window must be"),
    ],
)
def test_bad_arguments(change, message):
    given = dict(zip(["q", "k_cache", "v_cache"], cache(), strict=True), lengths=None)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        vitops.cached_attention(**given | change)


def test_a_backward_pass_raises_clearly():
    q, k, v = cache()
    out = vitops.cached_attention(q.requires_grad_(), k, v, None)
    with pytest.raises(NotImplementedError, match="is for inference"):
        out.sum().backward()


def test_autocast_counting_and_explaining():
    q, k, v = cache()
    with torch.autocast(DEVICE, torch.bfloat16), FlopCounterMode(display=False) as counter:
        assert vitops.cached_attention(q, k, v, numbers(30, 9, 4), numbers(0, 2, 4)).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * 37 * 2 * 4 * 32
    assert (vitops.explain(vitops.cached_attention, q, k, v, None).backend == "cpu") == (DEVICE == "cpu")


def turned(x, cos, sin, positions, interleaved):
    """The first channels of `[B, T, H, D]`, as complex numbers."""
    pairs = cos.shape[1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin)[positions][:, :, None]
    out = x.clone()
    out[..., first], out[..., second] = product.real, product.imag
    return out


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"rotary_interleaved": False},
        {"window_size": (3, -1), "cache_batch_idx": (2, 0)},
        {"causal": True, "alibi_slopes": ((0.5, 0.1, 0, 1), (0.2, 0.3, 1, 0)), "return_softmax_lse": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_flash_attn_with_kvcache_appends_rotates_and_skips_left_padding(options, compiled):
    (q, keys, values), lengths, pads = cache(), numbers(28, 5), numbers(0, 3)
    options = {
        name: torch.tensor(x, device=DEVICE) if name[:5] in ("cache", "alibi") else x for name, x in options.items()
    }
    q, k, v, angles = q[:2], q[1:, :, :2].cos(), q[1:, :, 2:].sin(), keys[0, :, 0, :6].clone()
    rows, places = options.get("cache_batch_idx", numbers(0, 1)), lengths[:, None] + numbers(0, 1)
    tables, interleaved = (angles.cos(), angles.sin()), options.get("rotary_interleaved", True)
    after = keys.clone(), values.clone()
    after[0][rows[:, None], places], after[1][rows[:, None], places] = turned(k, *tables, places, interleaved), v
    query = turned(q, *tables, places if interleaved else places[:, [0, 0]], interleaved)
    settings = {
        "causal": "causal" in options,
        "window": options.get("window_size"),
        "slopes": options.get("alibi_slopes"),
    }

    function = flash_attn_with_kvcache
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    out = function(q, keys, values, k, v, *tables, lengths, cache_leftpad=pads, **options)
    if "return_softmax_lse" in options:
        out, lse = out
        assert lse.shape == (2, 4, 2)
    torch.testing.assert_close((keys, values), after)
    assert_near(out, exact(query, after[0][rows], after[1][rows], lengths + 2, pads, **settings))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_seqlens": 29}, "got 0 and 31"),
        ({"cache_seqlens": -1}, "got 0 and -1"),
        ({"cache_seqlens": None}, "with cache_seqlens"),
        ({"v": torch.ones(3, 1, 2, 16)}, "v must have shape"),
        ({"alibi_slopes": torch.ones(5)}, "alibi_slopes"),
        ({"block_table": torch.ones(1)}, "no paged cache"),
    ],
)
def test_a_refused_call_writes_nothing(options, message):
    q, keys, values = (x.cpu() for x in cache())
    before, new = (keys.clone(), values.clone()), {"k": q[:, :, :2], "v": q[:, :, 2:], "cache_seqlens": 3}
    with pytest.raises((ValueError, NotImplementedError), match=message):
        flash_attn_with_kvcache(q, keys, values, **new | options)
    assert all(map(torch.equal, (keys, values), before))
