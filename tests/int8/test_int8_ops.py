import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import vitops
from tests.support import int8
from tests.support.packs import DEVICE
from tests.support.towers import one_warning
from vitops.kernels import int8 as reference
from vitops.kernels.cpu import int8 as kernels
from vitops.kernels.cpu import library

ops = torch.ops.vitops


@pytest.fixture(params=["default", "reference", "onednn"])
def route(request, monkeypatch):
    """The last is the one that a processor with AMX takes."""
    if request.param == "onednn" and not kernels.products.has_fast_int_mm():
        pytest.skip("needs AVX-512 VNNI")
    monkeypatch.setattr(kernels, "_is_onednn_faster", lambda: request.param == "onednn")
    monkeypatch.setattr(kernels.abi, "TOKENS_FOR_AMX", 1)
    with vitops.use_backend("reference" if request.param == "reference" else "cpu"):
        yield


def operands(rows=6, width=32, outputs=5):
    return list(int8.random_operands(rows, width, outputs, torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("channels", [1, 40, 768, 3420])
def test_rounding_is_as_documented(route, dtype, channels):
    x = torch.randn(channels, 2, 3, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype).permute(1, 2, 0)
    x[0, 0] = 0
    int8.assert_rounded(x, *ops.int8_round(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(300, 64, 9), (4, 30, 7), (0, 16, 3), (2, 16, 0)], ids=str)
def test_product_with_any_strides(route, dtype, shape):
    given = [*operands(*shape), torch.linspace(-1, 1, shape[2]).to(dtype)]
    strided = [torch.stack([x, x], -1).to(DEVICE)[..., 1] for x in given]
    shifted = [torch.cat([x.flatten()[:1], x.flatten()]).to(DEVICE)[min(x.numel(), 1) :].view(x.shape) for x in given]
    for each in (strided, shifted):
        out = ops.int8_linear(*each, dtype)
        tolerance = 2**-7 if dtype == torch.bfloat16 else 1e-6
        torch.testing.assert_close(out.cpu().double(), int8.product(*given), rtol=tolerance, atol=1e-6)


@pytest.mark.skipif(DEVICE != "cpu" or not kernels.products.has_fast_int_mm(), reason="needs AVX-512 VNNI")
@pytest.mark.parametrize(("rows", "products"), [(64, 0), (600, 3)])
def test_with_amx_few_rows_stay_on_our_kernel_and_no_pass_sums_the_weights(monkeypatch, rows, products):
    monkeypatch.setattr(kernels, "_is_onednn_faster", lambda: True)
    given = operands(rows)
    with torch.profiler.profile() as calls:
        out = ops.int8_linear(*given, None, torch.float32)
    names = [each.name for each in calls.events()]
    assert (names.count("aten::_int_mm"), names.count("aten::sum")) == (products, 0)
    torch.testing.assert_close(out.double(), int8.product(*given, None), rtol=1e-6, atol=1e-6)


def test_nan_and_infinity_stay_in_their_token(route):
    x = torch.randn(5, 40, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    weight = reference.round_weight(x.cos())
    clean = ops.int8_linear(*ops.int8_round(x), *weight, None, x.dtype)
    x[1, 3], x[3, 39] = torch.nan, torch.inf
    out = ops.int8_linear(*ops.int8_round(x), *weight, None, x.dtype)
    assert out[1::2].isnan().all()
    assert torch.equal(out[::2], clean[::2])


def test_an_outlier_costs_the_other_channels_little(route):
    x, weight = torch.randn(2, 64, 768, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    x[:, 5], weight[:, 5] = 100, 0
    out, exact = ops.int8_linear(*ops.int8_round(x), *reference.round_weight(weight), None, x.dtype), x @ weight.T
    unrotated = (x * 1.27).round() / 1.27 @ weight.T
    assert (out - exact).norm() < 0.2 * (unrotated - exact).norm()


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.zeros(6, 32, dtype=torch.int8), "codes must be torch.uint8, got torch.int8"),
        (1, torch.ones(5), "scales must have shape [6], got [5]"),
        (2, torch.zeros(6, 1).byte(), "zero_points must have shape [6], got [6, 1]"),
        (3, torch.zeros(5, 48).char(), "weight must have shape [5, 32], got [5, 48]"),
        (3, torch.zeros(32).char(), "weight [N, P], got [6, 32] and [32]"),
        (4, torch.ones(5).half(), "weight_scales must be torch.float32, got torch.float16"),
        (5, torch.ones(4), "bias must have shape [5], got [4]"),
        (6, torch.int32, "dtype must be float16, bfloat16, float32 or float64, got torch.int32"),
    ],
)
def test_bad_operands(index, value, message):
    given = [*operands(), None, torch.float32]
    given[index] = value
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        ops.int8_linear(*given)


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.ones(2, 0), "at least 1"), (torch.ones(65537), "at most 65536"), (torch.ones(3).int(), "got torch.int32")],
)
def test_bad_rows(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.int8_round(x)


def test_operations_are_counted():
    with FlopCounterMode(display=False) as counter:
        ops.int8_linear(*operands(), None, torch.float32)
    assert counter.get_total_flops() == 2 * 6 * 32 * 5


def test_a_processor_with_no_kernel_says_so_once(monkeypatch):
    monkeypatch.setattr(library.load(), "isa", 0)
    kernels._warn_once.cache_clear()
    with one_warning("no int8 kernel for a processor without AVX2"):
        outs = [ops.int8_linear(*operands(), None, torch.float32) for _ in range(2)]
    torch.testing.assert_close(outs[1].double(), int8.product(*operands(), None), rtol=1e-6, atol=0)
