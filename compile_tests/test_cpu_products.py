"""What `vitops.compile` does to a CPU tower's linear layers and activations."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import vitops
from tests.support.towers import DEVICE, GRIDS, assert_near, gradients, make_inputs, run, stock_and_copy
from vitops.integrations import linear_layers
from vitops.kernels import linear as reference
from vitops.kernels.cpu import abi, linear, products

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="is about the CPU's products")

WIDE = {"hidden_size": 256, "intermediate_size": 260, "out_hidden_size": 256}


@pytest.fixture
def rerouted(monkeypatch):
    """On any processor. The list gains the arguments of each call of our kernel, or without AVX-512 of a stand-in."""
    monkeypatch.setattr(products, "dtypes_to_reroute", lambda: [torch.float32])
    monkeypatch.setattr(products, "is_float32_slow", lambda: True)
    monkeypatch.setattr(
        linear_layers, "_MIN_MULTIPLIES", linear.MIN_MULTIPLIES // torch.get_num_threads()
    )  # The merger here is small.
    calls, kernel = [], abi.linear if products.has_linear_kernel(torch.float32) else reference.linear
    monkeypatch.setattr(abi, "linear", lambda *arguments: calls.append(arguments) or kernel(*arguments))
    return calls


def compiled_by_our_pass(function):
    return torch.compile(function, backend="vitops", fullgraph=True)


@torch.no_grad()
def test_a_wide_tower_compiles_once_and_sees_its_weights_change(rerouted, graphs):
    stock, tower = stock_and_copy(**WIDE)
    vitops.compile(tower)
    for grid in (GRIDS[3], GRIDS[8], GRIDS[0]):
        inputs = make_inputs(stock, grid)
        rerouted.clear()
        assert_near(run(tower, inputs), run(stock, inputs))
    assert len(rerouted) == 2 * 5 + 2  # each block's layers, and the merger's

    for each in (stock, tower):
        each.blocks[1].mlp.up_proj.weight.data.mul_(2)
        each.merger.mlp[0].weight.data[0] = 1
    assert_near(run(tower, inputs), run(stock, inputs))
    halved = {name: weight / 2 for name, weight in stock.state_dict().items()}
    for each in (stock, tower):
        each.load_state_dict(halved)
    assert_near(run(tower, inputs), run(stock, inputs))
    assert graphs() == 1


def test_a_wide_tower_trains_on_one_graph(rerouted, graphs):
    stock, tower = stock_and_copy("qwen3_vl", **WIDE)
    vitops.compile(tower)
    for grid in (
        [(1, 4, 4), (2, 2, 3)],
        [(1, 6, 6)] * 29,
    ):  # The second is past the size at which Inductor changes how it sums.
        inputs = make_inputs(stock, grid)
        rerouted.clear()
        assert_near(gradients(tower, inputs), gradients(stock, inputs))
        assert len(rerouted) >= 3 * 2 * 4  # three products for each of a block's layers
        for each in (stock, tower):
            torch.optim.SGD(each.parameters(), lr=1e-5).step()
    assert graphs() == 1


@torch.no_grad()
def test_a_thin_layer_is_left_to_pytorch(rerouted):
    x, thin, wide = torch.randn(4000, 256), torch.randn(128, 256), torch.randn(256, 256)
    compiled_by_our_pass(lambda x: (F.linear(x, thin), F.linear(x, wide)))(x)
    assert [weight.shape for _, weight, *_ in rerouted] == [wide.shape]


def test_gelu_is_as_exact_as_pytorchs():
    x = torch.cat([torch.linspace(-12, 12, 9999), torch.tensor([-1e30, -1e4, 0, 1e4, 1e30])])
    out, (code,) = run_and_get_code(compiled_by_our_pass(lambda x: F.gelu(x, approximate="tanh")), x)
    assert ".tanh()" not in code
    exact = F.gelu(x.double(), approximate="tanh")
    assert (out - exact).abs().max() <= 2 * (F.gelu(x, approximate="tanh") - exact).abs().max()


FORMULAS = {
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "tanh gelu by hand": lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3))),
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "swiglu": lambda x: F.silu(x) * torch.arange(256),
    "not quite silu": lambda x: x * torch.sigmoid(1.001 * x),
    "a residual": lambda x: torch.arange(65536.0).view(2, 128, 256).cos() + x,
    "a broadcast": lambda x: x + torch.arange(256.0).view(1, 1, -1),
    "not alone": lambda x: F.gelu(x) + x,
}


@torch.no_grad()
def test_an_activation_or_a_residual_is_fused_only_where_it_is_one(rerouted):
    x, *weights = torch.randn(len(FORMULAS) + 1, 256, 256, generator=torch.Generator().manual_seed(0)) / 3

    def layers(x, weights):
        return [formula(F.linear(x, each)) for formula, each in zip(FORMULAS.values(), weights, strict=True)]

    outs = compiled_by_our_pass(layers)(x.view(2, 128, 256), weights)
    activations = sorted(activation or "" for *_, activation, _ in rerouted)
    assert activations == ["", "", "", "", "gelu", "gelu_tanh", "gelu_tanh", "quick_gelu", "silu"]
    assert sum(residual is not None for *_, residual in rerouted) == 1
    assert_near(
        [out.double() for out in outs], layers(x.view(2, 128, 256).double(), [each.double() for each in weights])
    )
