"""The linear layers of a patched encoder, on each kind of processor."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import vitops
from tests.support.torchscript import needs_torchscript
from vitops.kernels import linear as reference
from vitops.kernels.cpu import abi, linear, products

WIDTH, TOKENS = 256, 160


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)).relu_()


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """It stages a processor on which float32 and bfloat16 both gain, and gets the dtype of each of our products."""
    monkeypatch.setattr(products, "dtypes_to_reroute", lambda: [torch.float32])
    monkeypatch.setattr(products, "is_float32_slow", lambda: True)
    if not products.has_linear_kernel(torch.float32):
        monkeypatch.setattr(abi, "linear", reference.linear)
    monkeypatch.setattr(products, "dtypes_slower_than_float32", lambda: [torch.bfloat16])
    log, product = [], linear.linear
    monkeypatch.setattr(linear, "linear", lambda x, *rest: log.append(x.dtype) or product(x, *rest))
    return log


def pair(dtype=torch.float32):
    torch.manual_seed(0)
    stock = nn.Sequential(Block()).to(dtype)
    return stock, vitops.patch(copy.deepcopy(stock)), torch.randn(2, TOKENS, WIDTH).to(dtype)


def results(model, x):
    out = model(x := x.clone().requires_grad_())
    return [out, *torch.autograd.grad(out.square().sum(), [x, *model.parameters()])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outputs_and_gradients_are_as_near_float64_as_stocks(dtype, calls):
    stock, model, x = pair(dtype)
    exact = results(copy.deepcopy(stock).double(), x.double())
    for ours, theirs, expected in zip(results(model, x), results(stock, x), exact, strict=True):
        assert ours.dtype == dtype
        assert (ours - expected).norm() <= 2 * (theirs - expected).norm() + 1e-6 * expected.norm()
    assert calls == [dtype] * 6


def test_second_derivatives():
    found = []
    for layer in (each[0].qkv for each in pair()[:2]):
        x = pair()[2].requires_grad_()
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), layer.weight)[0])
    assert (found[1] - found[0]).norm() <= 1e-5 * found[0].norm()


class Listening(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("context", "tokens", "dtype"),
    [
        (nullcontext, 4, torch.float32),
        (nullcontext, TOKENS, torch.float64),
        (Listening, TOKENS, torch.float32),
        (lambda: FlopCounterMode(display=False), TOKENS, torch.float32),
        (lambda: torch.autocast("cpu"), TOKENS, torch.float32),
    ],
    ids=["small", "a dtype that is fast", "a function mode", "a dispatch mode", "autocast"],
)
def test_what_stays_with_pytorch(context, tokens, dtype, calls):
    _, model, x = pair(dtype)
    with context():
        model(x[:, :tokens])
    assert not calls


def test_graphs_hold_plain_linear(calls):
    _, model, x = pair()
    graphs = [str(torch.export.export(model, (x,)).graph)]
    torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)(x)
    assert all("linear" in each and "vitops" not in each for each in graphs)
    assert not calls


@needs_torchscript
def test_a_trace_holds_plain_linear(calls):
    _, model, x = pair()
    assert str(torch.jit.trace(model, x, check_trace=False).inlined_graph).count("aten::linear") == 2
    assert not calls


def test_batched_gradients(calls):
    *models, x = pair()
    jacobian = partial(torch.autograd.functional.jacobian, inputs=x, vectorize=True)
    torch.testing.assert_close(
        *(jacobian(lambda x, model=each: model(x).sum((1, 2))) for each in models), atol=1e-4, rtol=1e-4
    )
    assert calls


def test_an_input_that_is_not_contiguous_may_be_written_to(calls):
    def gradient(layer):
        x = pair()[2].transpose(0, 1)
        x += layer(x)
        return torch.autograd.grad(x.sum(), layer.weight)

    torch.testing.assert_close(*(gradient(each[0].out) for each in pair()[:2]), atol=1e-3, rtol=1e-4)
    assert calls


def test_a_checkpoint_is_recomputed_as_it_was_computed():
    stock, model, x = pair()
    with FlopCounterMode(display=False):
        out = checkpoint(model[0].qkv, x.requires_grad_(), use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (out, stock[0].qkv(x))))


def test_a_wrong_width_meets_pytorchs_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        pair()[1][0].qkv(torch.zeros(TOKENS, 2 * WIDTH))


@torch.no_grad()
def test_copies_keep_it_and_unpatch_undoes_it(calls):
    stock, model, x = pair()
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        each[0].out.weight.zero_()
        assert torch.equal(each(x), x)
    assert torch.equal(vitops.unpatch(model)(x), stock(x))
    assert len(calls) == 4


@torch.no_grad()
def test_quantize_takes_patched_layers():
    stock, model, x = pair()
    assert torch.equal(vitops.quantize(model)[0].qkv(x), vitops.quantize(stock)[0].qkv(x))
    assert type(model[0].qkv) is not nn.Linear


@pytest.mark.parametrize("shape", [(2 * TOKENS,), (2, TOKENS)])
def test_a_frozen_layers_output_takes_a_write_that_trains(shape, calls):
    with torch.no_grad():
        out = pair()[1][0].out(torch.randn(*shape, WIDTH))
    out += (learned := torch.zeros(WIDTH, requires_grad=True))
    out.sum().backward()
    assert (out.shape, learned.grad[0], len(calls)) == ((*shape, WIDTH), 2 * TOKENS, 1)


def test_an_input_and_a_gradient_that_are_broadcast():
    x = torch.randn(WIDTH).expand(2, TOKENS, WIDTH)
    stock, ours = (torch.autograd.grad(each[0].qkv(x).sum(), each[0].qkv.weight)[0] for each in pair()[:2])
    assert (ours - stock).norm() <= 1e-5 * stock.norm()


def test_a_library_may_take_the_function_out_of_our_forward():
    stock, model, x = pair()
    torch.testing.assert_close(model[0].qkv.forward.func(model[0].qkv, x), stock[0].qkv(input=x))
    torch.testing.assert_close(model[0].qkv(input=x), stock[0].qkv(x))


def test_a_replaced_functional_linear_is_kept(monkeypatch):
    stock, model, x = pair()
    monkeypatch.setattr(F, "linear", lambda *args, linear=F.linear: linear(*args).neg())
    torch.testing.assert_close(model(x), stock(x))


def test_describe_counts_the_layers_that_gain():
    model = pair()[1]
    assert "linear layers: 2 take a faster product" in vitops.describe(model)
    assert "linear layers" not in vitops.describe(model.double())


def test_another_librarys_linear_is_kept(calls, monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda layer, x: F.linear(x, layer.weight).neg())
    stock, model, x = pair()
    torch.testing.assert_close(model(x), stock(x))
    assert not calls
