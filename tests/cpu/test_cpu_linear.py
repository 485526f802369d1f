"""The kernels that round rows and multiply them, on every instruction set, with and without VNNI."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import int8
from vitops.kernels.cpu import abi, products
from vitops.kernels.linear import ACTIVATIONS
from vitops.meta.int8 import Operands

# Rows, inputs and outputs: the least, every kind of remainder, several runs of words, and several stretches of rows.
SHAPES = [(1, 4, 1), (3, 44, 5), (17, 64, 97), (70, 1604, 203), (600, 768, 40)]


def int8_linear(*arguments):
    return abi.int8_linear(Operands(*arguments))


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture(params=["vnni", "no vnni"])
def multiplier(request, isa, loaded, monkeypatch):
    if isa == "portable" or (request.param == "vnni" and not loaded.has_vnni(loaded.isa)):
        pytest.skip("there is no such kernel here")
    monkeypatch.setattr(loaded, "vnni_isas", {loaded.isa} if request.param == "vnni" else set())


@pytest.mark.parametrize("channels", [1, 15, 48, 100, 256, 384, 770, 1920, 2048])
def test_rounding(dtype, channels, generator):
    x = torch.randn(6, channels + 3, generator=generator).to(dtype)[:, 3:]
    x[1], x[2], x[3, 0], x[4] = 0, x[2].abs(), 3e4, x[4] * 1e-4
    int8.assert_rounded(x, *abi.round_rows(x))


@pytest.mark.parametrize("channels", [3, 100, 768])
def test_rounding_after_a_layer_norm(dtype, channels, generator):
    weight, bias, *rows = torch.randn(6, channels, generator=generator).to(dtype)
    x = torch.stack(rows) * torch.tensor([[1], [0], [0.01], [300]], dtype=dtype) + 0.5
    exact = F.layer_norm(x.double(), [channels], weight.double(), bias.double(), 1e-3)
    int8.assert_rounded(exact, *abi.round_rows(x, (weight, bias), 1e-3))


@pytest.mark.parametrize("channels", [20, 768])
def test_a_row_that_is_not_finite_spoils_itself_alone(dtype, channels, generator):
    x = torch.randn(9, channels, generator=generator).to(dtype)
    clean = abi.round_rows(x)
    x[1, 0], x[3, -1], x[5, 7], x[7, 2:4] = torch.nan, torch.inf, -torch.inf, torch.inf
    spoilt = abi.round_rows(x)
    assert spoilt[1][1::2].isnan().all()
    assert all(torch.equal(a[::2], b[::2]) for a, b in zip(clean, spoilt, strict=True))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_int8_product(dtype, multiplier, shape, generator):
    operands = int8.random_operands(*shape, generator)
    noise = torch.randn(shape[0], shape[2], generator=generator).to(dtype)
    for bias, residual in ((None, None), (noise[0], None), (None, noise)):
        exact = int8.product(*operands, bias) + (0 if residual is None else residual)
        out = int8_linear(*operands, bias, dtype, None, residual)
        torch.testing.assert_close(out.double(), exact, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize(
    "pair", [(127, 127), (-128, -128), (127, 1), (127, 2), (-128, 0), (-128, -1), (-128, 127)], ids=str
)
def test_no_sum_saturates(multiplier, pair):
    """Without VNNI, two neighbouring products are summed in 16 bits."""
    codes, weight = torch.full((3, 72), 255).byte(), torch.tensor([[*pair, 0, 0] * 18, [0, 0, *pair] * 18]).char()
    out = int8_linear(codes, torch.ones(3), torch.zeros(3).byte(), weight, torch.ones(2), None, torch.float32)
    assert out.eq(255 * sum(pair) * 18).all()


def test_the_widest_row_fits_in_int32(multiplier):
    codes, weight = torch.tensor([[255], [0]]).byte().repeat(1, 65536), torch.full((1, 65536), -128).char()
    out = int8_linear(codes, torch.ones(2), 255 - codes[:, 0], weight, torch.ones(1), None, torch.float32)
    assert out.flatten().tolist() == [-255 * 128 * 65536, 255 * 128 * 65536]


def test_a_token_has_the_same_bits_alone_and_on_any_threads(dtype, multiplier, set_threads, generator):
    x, (*_, weight, scales) = (
        torch.randn(300, 256, generator=generator).to(dtype),
        int8.random_operands(1, 256, 200, generator),
    )

    def run(rows, threads):
        set_threads(threads)
        return int8_linear(*abi.round_rows(rows), weight, scales, None, dtype, "gelu_tanh")

    together = run(x, 1)
    assert torch.equal(run(x, 3), together)
    assert torch.equal(run(x[77:78], 1), together[77:78])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(multiplier, name):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -1e4, 1e4, 1e30, torch.inf, torch.nan])])
    zeros = torch.zeros(1, 4).byte(), torch.ones(1), torch.zeros(1).byte(), torch.zeros(len(x), 4).char()
    (out,) = int8_linear(*zeros, torch.ones(len(x)), x, torch.float32, name)
    torch.testing.assert_close(out[:-2].double(), ACTIVATIONS[name](x[:-2].double()), rtol=2**-22, atol=4e-7)
    assert out[-2] == torch.inf
    assert out[-1].isnan()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_float_product(dtype, shape, set_threads, generator):
    if not products.has_linear_kernel(dtype):
        pytest.skip("there is no such kernel here")
    rows, inputs, outputs = shape
    x, weight = (torch.randn(count, inputs + 2, generator=generator).to(dtype)[:, 2:] for count in (rows, outputs))
    bias = torch.randn(outputs, generator=generator).to(dtype)
    exact, out = F.linear(x.double(), weight.double(), bias.double()), abi.linear(x, weight, bias)
    floor = exact.norm() * (2**-22 if dtype == torch.float32 else 2**-9)
    assert (out - exact).norm() <= 2 * max((F.linear(x, weight, bias) - exact).norm(), floor)
    set_threads(3)
    # A few tokens have a kernel of their own, which sums in another order.
    alone = 1 if rows <= abi.FEW_TOKENS else abi.FEW_TOKENS + 1
    assert torch.equal(abi.linear(x[-alone:], weight, bias), out[-alone:])
    assert torch.equal(abi.linear(x, weight, bias), out)


@pytest.mark.parametrize("shape", [(18, 4, 1), (19, 44, 5), *SHAPES[2:], (21, 2, 3), (33, 802, 110)], ids=str)
def test_transposed_operands_give_the_same_bits(dtype, shape, set_threads, generator):
    if not products.has_linear_kernel(dtype):
        pytest.skip("there is no such kernel here")
    rows, inputs, outputs = shape
    x, weight = (torch.randn(count, inputs, generator=generator).to(dtype) for count in (rows, outputs))
    expected = abi.linear(x, weight, None)
    # Any value that is read from between the columns would show.
    x_t, weight_t = (F.pad(each.T.contiguous(), (1, 2), value=torch.nan)[:, 1:-2].T for each in (x, weight))
    for threads, operands in enumerate([(x_t, weight), (x, weight_t), (x_t, weight_t), (x, weight)], start=1):
        set_threads(threads)
        assert torch.equal(abi.linear(*operands, None), expected)
