"""`torch.compile(backend="vitops")`."""

from importlib.metadata import entry_points

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import vitops
from tests.support.any_model import small_model
from tests.support.encoders import noise
from tests.support.fresh import output_of
from tests.support.towers import DEVICE, assert_near
from vitops.integrations.inductor.backend import backend
from vitops.kernels.cpu import products
from vitops.testing._samples import samples

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it leaves SDPA and the products as they are")

WITH_NO_IMPORT = """
import sys, torch
attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x)
x = torch.randn(1, 2, 1100, 16)
assert "vitops" not in sys.modules
compiled = torch.compile(attend, backend="vitops")
torch.testing.assert_close(compiled(x), attend(x))
import vitops
assert not vitops.kernels.cpu.defers.leads_sdpa(x.dtype) or vitops.explain(compiled, x).backend == "cpu"
"""


def test_it_is_found_with_no_import():
    if not entry_points(group="torch_dynamo_backends", name="vitops"):
        pytest.skip("vitops is not installed")
    output_of(WITH_NO_IMPORT)


@pytest.mark.usefixtures("small_calls_reach_our_op")
@torch.no_grad()
def test_a_decoder_on_a_padded_batch(our_calls, graphs):
    stock = small_model(pytest.importorskip("transformers").LlamaModel, num_hidden_layers=1, use_cache=False)
    compiled, ids = torch.compile(stock, backend=backend, fullgraph=True), torch.arange(40).view(2, 20)
    for padding in (9, 3):
        mask = (torch.arange(20) >= torch.tensor([[0], [padding]])).long()
        assert_near(compiled(ids, mask)[0], stock(ids, mask)[0])
    assert [call.lengths for call in our_calls] == [[20, 11], [20, 17]]
    assert graphs() == 1


@torch.no_grad()
def test_a_decoding_step_gets_our_ops(monkeypatch):
    monkeypatch.setattr(products, "dtypes_to_reroute", list)
    monkeypatch.setattr(products, "dtypes_slower_than_float32", lambda: [torch.bfloat16])

    def step(x, weight, keys):
        return F.scaled_dot_product_attention(F.linear(x, weight).view(1, 1, -1, 2048), keys, keys)

    weight, keys = noise(2048, 2048).bfloat16(), noise(1, 1, 9, 2048).bfloat16()
    for rows in (1, 15):
        inputs = weight[:rows] / 512, weight, keys
        out, (code,) = run_and_get_code(torch.compile(step, backend=backend, dynamic=False), *inputs)
        exact = step(*(x.double() for x in inputs))
        assert (out - exact).norm() <= 2 * (step(*inputs) - exact).norm()
        assert ("vitops.masked_attention" in code) == (rows == 1 and products.has_step_kernels())
        assert ("vitops.linear" in code) == (rows > 1 or products.has_step_kernels())


@pytest.mark.parametrize(
    ("is_slow", "tokens", "has_our_op"), [(False, 600, False), (False, 1500, True), (True, 600, True)]
)
@torch.no_grad()
def test_where_float32_is_fast_a_small_first_call_keeps_sdpa(is_slow, tokens, has_our_op, monkeypatch):
    monkeypatch.setattr(products, "is_float32_slow", lambda: is_slow)
    monkeypatch.setattr("vitops.integrations.attention.choice._leads_sdpa", lambda dtype: True)
    attend = torch.compile(lambda x: F.scaled_dot_product_attention(x, x, x), backend=backend, dynamic=True)
    assert ("masked_attention" in run_and_get_code(attend, noise(1, 2, tokens, 8))[1][0]) == has_our_op


@pytest.mark.parametrize("is_global", [True, False])
@torch.no_grad()
def test_a_users_own_pass_runs_beside_ours(is_global):
    def double(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            node.args = (node.args[0], 14) if node.args[1] == 7 else node.args

    class Block(torch.nn.Module):
        def forward(self, x):
            return F.gelu(F.scaled_dot_product_attention(x, x, x), approximate="tanh") + 7

    x, option = noise(2, 2, 5, 8), {"post_grad_custom_post_pass": double}
    with torch._inductor.config.patch(option if is_global else {}):
        out, (code,) = run_and_get_code(vitops.compile(Block(), options={} if is_global else option), x)
    assert_near(out, Block()(x) + 7)
    assert ".tanh()" not in code


def test_a_sum_over_a_scalar():
    assert torch.compile(lambda x: (2 * x).sum(0), backend=backend)(torch.tensor(3.0)) == 6


@pytest.mark.usefixtures("small_calls_reach_our_op")
@pytest.mark.parametrize("name", ["masked_attention", "masked_attention_backward"])
def test_the_op_for_sdpa_passes_opcheck_on_our_kernels_too(name, our_calls):
    for arguments in samples(name, torch.float32):
        vitops.testing.opcheck(getattr(torch.ops.vitops, name), arguments)
    assert our_calls
