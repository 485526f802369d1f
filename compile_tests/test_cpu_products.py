"""What `vitops.compile` does to a CPU tower's linear layers and activations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import vitops
from tests.support.towers import DEVICE, GRIDS, assert_near, blocks_of, gradients, make_inputs, run, stock_and_copy
from vitops.kernels.cpu import onednn, products

pytestmark = pytest.mark.skipif(DEVICE != "cpu" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

WIDE = {"hidden_size": 256, "intermediate_size": 260, "out_hidden_size": 256}


@pytest.fixture
def onednn_calls(monkeypatch):
    """On any processor. The list gains the shape of each weight that oneDNN is given."""
    monkeypatch.setattr(products, "dtypes_to_reroute", lambda: [torch.float32])
    calls, product = [], onednn.internals.onednn_linear.get()
    monkeypatch.setattr(
        onednn.internals, "onednn_linear", lambda x, w, *rest: calls.append(w.shape) or product(x, w, *rest)
    )
    return calls


def compiled_by_our_pass(function):
    return torch.compile(function, backend="vitops", fullgraph=True)


@torch.no_grad()
def test_a_wide_tower_compiles_once_and_sees_its_weights_change(onednn_calls, graphs):
    stock, tower = stock_and_copy(**WIDE)
    vitops.compile(tower)
    for grid in (GRIDS[3], GRIDS[8], GRIDS[0]):
        inputs = make_inputs(stock, grid)
        onednn_calls.clear()
        assert_near(run(tower, inputs), run(stock, inputs))
    assert len(onednn_calls) == 2 * 5 + 2  # each block's layers, and the merger's

    for each in (stock, tower):
        each.blocks[1].mlp.up_proj.weight.data.mul_(2)
        each.merger.mlp[0].weight.data[0] = 1
    assert_near(run(tower, inputs), run(stock, inputs))
    halved = {name: weight / 2 for name, weight in stock.state_dict().items()}
    for each in (stock, tower):
        each.load_state_dict(halved)
    assert_near(run(tower, inputs), run(stock, inputs))
    assert graphs() == 1


def test_a_wide_tower_trains_on_one_graph(onednn_calls, graphs):
    stock, tower = stock_and_copy("qwen3_vl", **WIDE)
    vitops.compile(tower)
    for grid in (GRIDS[0], [(1, 6, 6)] * 29):  # The second is past the size at which Inductor changes how it sums.
        inputs = make_inputs(stock, grid)
        onednn_calls.clear()
        assert_near(gradients(tower, inputs), gradients(stock, inputs))
        assert len(onednn_calls) >= 3 * 2 * 4  # three products for each of a block's layers
        for each in (stock, tower):
            torch.optim.SGD(each.parameters(), lr=1e-5).step()
    assert graphs() == 1


@torch.no_grad()
def test_a_thin_layer_is_left_to_pytorch(onednn_calls):
    x, thin, wide = torch.randn(4000, 256), torch.randn(128, 256), torch.randn(256, 256)
    compiled_by_our_pass(lambda x: (F.linear(x, thin), F.linear(x, wide)))(x)
    assert onednn_calls == [wide.shape]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_onednn_takes_any_strides(dtype):
    if dtype in products.dtypes_slower_than_float32():
        pytest.skip("oneDNN is never given it here")
    x, weight, bias = torch.randn(3, 600, 600, generator=torch.Generator().manual_seed(0)).to(dtype)
    for left in (x[:70, :300], x.T[:70, :300], x[::9, ::2], x[:1, :300].expand(70, -1)):
        for right in (weight[:300, :300], weight.T[:300, :300], weight[::2, ::2]):
            exact = F.linear(left.double(), right.double(), bias[::2, 0].double())
            out = onednn.linear(left, right, bias[::2, 0])
            assert out.is_contiguous()
            assert (out - exact).norm() <= 2 * (F.linear(left, right, bias[::2, 0]) - exact).norm()


def test_gelu_is_as_exact_as_pytorchs():
    x = torch.cat([torch.linspace(-12, 12, 9999), torch.tensor([-1e30, -1e4, 0, 1e4, 1e30])])
    out, (code,) = run_and_get_code(compiled_by_our_pass(lambda x: F.gelu(x, approximate="tanh")), x)
    assert ".tanh()" not in code
    exact = F.gelu(x.double(), approximate="tanh")
    assert (out - exact).abs().max() <= 2 * (F.gelu(x, approximate="tanh") - exact).abs().max()


def quantise(module):
    torchao = pytest.importorskip("torchao.quantization", exc_type=ImportError)
    torchao.quantize_(module, torchao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_an_int8_layer_gives_torchaos_values(dtype):
    torch.manual_seed(0)
    layer, x = quantise(torch.nn.Sequential(torch.nn.Linear(64, 40).to(dtype))), torch.randn(1700, 64).to(dtype)
    out, (code,) = run_and_get_code(compiled_by_our_pass(layer), x)
    assert "_vitops.int8_linear" in code
    assert_near(out, layer(x), 1e-5 if dtype == torch.float32 else 2**-5)


@torch.no_grad()
def test_an_int8_tower_compiles_once_and_is_as_exact_as_stock_in_int8(graphs):
    exact, stock = stock_and_copy()
    for block in blocks_of(stock):
        quantise(block)
    tower = vitops.compile(copy.deepcopy(stock), fullgraph=True)
    for grid in (GRIDS[0], GRIDS[8]):
        ours, theirs, right = (run(each, make_inputs(exact, grid)).pooler_output for each in (tower, stock, exact))
        assert (ours - right).norm() <= 1.2 * (theirs - right).norm()
    assert graphs() == 1
