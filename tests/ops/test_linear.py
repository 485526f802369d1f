"""`vitops.linear`, against `F.linear` in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import vitops
from tests.support.fresh import output_of
from tests.support.packs import DEVICE
from vitops.kernels.cpu import products

FORMULAS = {
    None: lambda x: x,
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "silu": lambda x: x / (1 + torch.exp(-x)),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "rows apart": lambda x: F.pad(x, (1, 4))[..., 1:-4],
    "columns apart": lambda x: F.pad(x.mT, (1, 2))[..., 1:-2].mT,
    "a last stride of 2": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[..., :1, :].expand(x.shape),
}


def noise(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def stock(x, weight, bias=None, activation=None, residual=None):
    out = FORMULAS[activation](F.linear(x, weight, bias))
    return out if residual is None else out + residual


def results(function, grad, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, grad)]


def assert_as_accurate(ours, theirs, grad, *inputs):
    exact = results(theirs, grad.double(), *(x.double() for x in inputs))
    for found, pytorch, right in zip(results(ours, grad, *inputs), results(theirs, grad, *inputs), exact, strict=True):
        assert (found.dtype, found.shape) == (pytorch.dtype, pytorch.shape)
        assert (found - right).norm() <= 2 * max((pytorch - right).norm(), 2**-22 * right.norm())


@pytest.fixture(params=["as it is", "widened"])
def processor(request, monkeypatch):
    if request.param == "widened":
        monkeypatch.setattr(products, "dtypes_to_reroute", list)
        monkeypatch.setattr(products, "dtypes_slower_than_float32", lambda: [torch.bfloat16, torch.float16])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_strides(processor, layout, dtype):
    for rows, inputs, outputs in [((67,), 300, 258), ((3, 23), 257, 261)]:
        grad, x, weight, bias = noise((*rows, outputs), (*rows, inputs), (outputs, inputs), (outputs, 2), dtype=dtype)
        for changed in range(3):
            operands = [LAYOUTS[layout](each) if at == changed else each for at, each in enumerate((grad, x, weight))]
            assert_as_accurate(vitops.linear, F.linear, *operands, bias[:, 0])
            assert vitops.linear(*operands[1:]).is_contiguous()


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_activation_and_residual(processor, activation, dtype):
    grad, residual, x, weight, bias = noise((2, 20, 256), (2, 20, 256), (2, 20, 256), (256, 256), 256, dtype=dtype)
    theirs = lambda x, weight, bias, residual: stock(x, weight, bias, activation, residual)  # noqa: E731
    for ours in (
        lambda x, weight, bias, residual: vitops.linear(x, weight, bias, activation=activation, residual=residual),
        lambda x, weight, bias, residual: torch.ops.vitops.linear(x, weight, bias, activation, residual),
    ):
        assert_as_accurate(ours, theirs, grad, x, weight / 16, bias, residual)


@pytest.mark.parametrize(("x", "weight"), [((5,), (3, 5)), ((0, 5), (3, 5)), ((2, 0), (3, 0)), ((2, 4, 5), (0, 5))])
def test_one_row_or_none(x, weight):
    inputs = noise((*x[:-1], weight[0]), x, weight, weight[0])
    torch.testing.assert_close(results(vitops.linear, *inputs), results(F.linear, *inputs))


@pytest.mark.parametrize("activation", [None, "gelu", "quick_gelu"])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_every_kind_of_derivative(activation, frozen):
    inputs = [x.requires_grad_(at != frozen) for at, x in enumerate(noise((2, 2, 3), (2, 3), 2, (2, 2, 2)))]
    op = lambda x, weight, bias, residual: torch.ops.vitops.linear(x, weight, bias, activation, residual)  # noqa: E731
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(op, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert torch.autograd.gradgradcheck(op, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_torch_func():
    xs, weights, bias = noise((3, 4, 5), (3, 2, 5), 2)

    def transformed(linear):
        loss = lambda weight, x: linear(x, weight, bias).sin().sum()  # noqa: E731
        return [
            torch.vmap(linear, (1, None, None))(xs, weights[0], bias),
            torch.vmap(linear, (None, 0))(xs, weights),
            torch.vmap(torch.func.grad(loss), (None, 0))(weights[0], xs),
            torch.func.hessian(loss)(weights[0], xs),
        ]

    torch.testing.assert_close(transformed(vitops.linear), transformed(F.linear))


def test_autocast_is_as_for_stock():
    grad, residual, x, weight, bias = noise((40, 256), (40, 256), (40, 256), (256, 256), 256, dtype=torch.float32)

    def under_autocast(function):
        def call(x, weight, bias, residual):
            with torch.autocast(DEVICE, torch.bfloat16):
                return function(x, weight, bias, residual=residual)

        return call

    assert_as_accurate(under_autocast(vitops.linear), under_autocast(stock), grad, x, weight, bias, residual)
    out = vitops.linear(x.requires_grad_(), weight)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert vitops.linear(x, weight).dtype == torch.bfloat16
        assert torch.ops.vitops.linear(x, weight).dtype == torch.float32
        torch.testing.assert_close(
            torch.autograd.grad(out, x, grad)[0], (grad.double() @ weight.double()).float(), atol=1e-4, rtol=0
        )


def test_an_input_of_which_stock_saves_a_copy_may_be_written_to():
    def gradient(linear):
        x, weight = noise((4, 2, 8), (8, 8))
        x = x.transpose(0, 1)
        x += linear(x, weight.requires_grad_()).relu_()
        return torch.autograd.grad(x.square().sum(), weight)

    torch.testing.assert_close(gradient(vitops.linear), gradient(F.linear))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(3, 5)}, ValueError, r"weight \[N, K\], got \[2, 4\] and \[3, 5\]"),
        ({"weight": torch.ones(3, 4).half()}, TypeError, "weight must have x's dtype"),
        ({"x": torch.ones(2, 4).long()}, TypeError, "x must be float16"),
        ({"bias": torch.ones(1)}, ValueError, r"bias must have shape \[3\]"),
        ({"activation": "relu"}, ValueError, "activation must be one of None, 'gelu'"),
        ({"residual": torch.ones(3)}, ValueError, r"residual must have shape \[2, 3\]"),
        ({"residual": torch.ones(2, 3).double()}, TypeError, "residual must have the output's dtype"),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_bad_arguments(change, error, message, trains):
    arguments = {"x": torch.ones(2, 4, requires_grad=trains), "weight": torch.ones(3, 4), "activation": "gelu"} | change
    with pytest.raises(error, match=message):
        vitops.linear(**arguments)


def test_flops():
    def count(linear):
        with FlopCounterMode(display=False) as counter:
            results(linear, *noise((2, 4, 3), (2, 4, 5), (3, 5)))
        return counter.get_total_flops()

    assert count(vitops.linear) == count(F.linear) == 3 * 2 * 8 * 5 * 3


def test_it_compiles_whole():
    grad, x, weight = noise((7, 3), (7, 5), (3, 5))
    compiled = torch.compile(partial(vitops.linear, activation="silu"), fullgraph=True, backend="aot_eager")
    expected = results(partial(stock, activation="silu"), grad, x, weight)
    torch.testing.assert_close(results(compiled, grad, x, weight), expected)


EVER_NEW_LENGTHS = """
import os, torch, vitops
torch.set_num_threads(1)
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
weight = torch.randn(256, 256, requires_grad=True)
for rows in range(250, 100, -1):
    vitops.linear(torch.randn(rows, 256, requires_grad=True), weight).sum().backward()
    before = resident() if rows == 240 else globals().get("before")
print((resident() - before) >> 20)
"""


def test_memory_stays_flat_over_new_lengths():
    assert int(output_of(EVER_NEW_LENGTHS)) < 20
