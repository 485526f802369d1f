"""Dropout in `vitops.compat`. With the rows of an identity as the values, the output is the weights that were kept."""

import warnings
from itertools import accumulate
from math import nan

import pytest
import torch

from tests.support.packs import DEVICE
from vitops import compat
from vitops.compat import _dropout, _dropout_warning
from vitops.testing import _oracle as oracle

pytestmark = pytest.mark.filterwarnings("ignore:vitops.*dropout_p is set")

P, HEADS = 0.25, 4
MASKS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window_size": (2, 1), "softmax_scale": -0.3},
    "causal window": {"causal": True, "window_size": (3, -1)},
}


def inputs(lengths, key_lengths, tail=0, dtype=torch.float64):
    torch.manual_seed(0)
    q, k = torch.randn(sum(lengths) + tail, HEADS, 8), torch.randn(sum(key_lengths) + tail, 2, 8)
    v = torch.eye(len(k))[:, None].repeat(1, 2, 1)
    for x in (q, k, v):
        x[len(x) - tail :] = nan
    return [x.to(DEVICE, dtype).requires_grad_() for x in (q, k, v)]


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def assert_dropped(out, qkv, lengths, key_lengths, options):
    mask = options.get("softmax_scale"), options.get("causal", False), options.get("window_size")
    weights = oracle.attention(*qkv, lengths, key_lengths, *mask, slopes=options.get("alibi_slopes"))[0]
    expected = weights * (out != 0) / (1 - P)
    torch.testing.assert_close(out, expected)
    assert abs((out != 0).sum() / (weights != 0).sum() - (1 - P)) < 0.1
    upstream = torch.randn_like(out)
    *found, grad_v = torch.autograd.grad(out, qkv, upstream)
    torch.testing.assert_close(found, list(torch.autograd.grad(expected, qkv[:2], upstream)))
    by_head = torch.einsum("qhk,qhd->khd", expected, upstream)
    torch.testing.assert_close(grad_v, by_head.unflatten(1, (2, -1)).sum(2))


def with_slopes(options, shape):
    slopes = None if shape is None else torch.rand(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return options | {"alibi_slopes": slopes}


@pytest.mark.parametrize("slopes", [None, (HEADS,), (3, HEADS)], ids=str)
@pytest.mark.parametrize("keys", [9, 5, 12])
@pytest.mark.parametrize("mask", MASKS)
def test_a_batch(mask, keys, slopes):
    qkv, options = inputs((9,) * 3, (keys,) * 3), with_slopes(MASKS[mask], slopes)
    out = compat.flash_attn_func(*(x.unflatten(0, (3, -1)) for x in qkv), P, **options)
    assert out.is_contiguous()
    assert_dropped(out.flatten(0, 1), qkv, (9,) * 3, (keys,) * 3, options)


@pytest.mark.parametrize("slopes", [None, (HEADS,), (6, HEADS)], ids=str)
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_segments(mask, traced, slopes, monkeypatch):
    if traced:
        monkeypatch.setattr(_dropout, "_by_runs", _dropout._under_one_mask)
    lengths = (7, 7, 0, 9, 3, 4), (7, 7, 2, 4, 0, 11)
    qkv, options = inputs(*lengths, tail=2), with_slopes(MASKS[mask], slopes)
    out = compat.flash_attn_varlen_func(*qkv, *map(offsets, lengths), 9, 11, P, **options)
    assert_dropped(out, qkv, *lengths, options)


@pytest.mark.parametrize("is_packed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_one_graph_and_one_warning(is_packed):
    torch._dynamo.reset()
    _dropout_warning._warn_once.cache_clear()
    options = with_slopes(MASKS["causal window"], (2, HEADS))

    def model(q, k, v, ends):
        if is_packed:
            return compat.flash_attn_varlen_func(q, k, v, ends, ends, 9, 9, P, **options)
        return compat.flash_attn_func(*(x.unflatten(0, (2, -1)) for x in (q, k, v)), P, **options).flatten(0, 1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (torch.compile(model, fullgraph=True, dynamic=not is_packed, backend="eager"), model):
            qkv = inputs((9, 9), (9, 9))
            assert_dropped(function(*qkv, offsets((9, 9))), qkv, (9, 9), (9, 9), options)
    assert len([each for each in caught if str(each.message).startswith("vitops: attention runs on SDPA")]) == 1


def test_autocast_does_not_round_the_bias():
    q, k, v = inputs((1,), (300,), dtype=torch.float32)
    slopes = torch.full((HEADS,), 0.1, device=DEVICE)
    with torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
        out = compat.flash_attn_func(q[None] * 0, k[None], v[None], 1e-9, alibi_slopes=slopes)
    expected = (torch.arange(300.0, device=DEVICE) / 10).softmax(0).expand_as(out)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("ends", [(), (0,)])
def test_no_tokens_still_train(ends):
    qkv = inputs((), (), tail=2)
    out = compat.flash_attn_varlen_func(*qkv, offsets(ends), offsets(ends), 0, 0, P)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), qkv)))


def test_offsets_are_checked():
    with pytest.raises(ValueError, match="cu_seqlens_k must end at or before the 5 tokens given, got 6"):
        compat.flash_attn_varlen_func(*inputs((5,), (5,)), offsets((5,)), offsets((6,)), 5, 6, P)
