"""int8 under the compiler: `vitops.quantize`, and torchao's."""

import copy
import io
import re
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.profiler import profile

import vitops
from tests.support.towers import DEVICE, GRIDS, assert_near, blocks_of, gradients, make_inputs, run, stock_and_copy
from vitops.cli.bench.race import relative_error
from vitops.kernels.cpu import int8, library

pytestmark = pytest.mark.filterwarnings("ignore:vitops. int8 layers save memory")
on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="is about the CPU's products")


@torch.no_grad()
def test_a_tower_compiles_once_and_sees_new_weights(graphs):
    stock, tower = stock_and_copy("idefics3")
    eager = vitops.quantize(copy.deepcopy(stock))
    vitops.quantize(vitops.compile(tower, fullgraph=True))
    _, (code,) = run_and_get_code(run, tower, make_inputs(stock))
    assert code.count("vitops.int8_round.default(") == 4  # q, k and v share one
    if DEVICE == "cpu" and int8.runs_our_kernel():  # Two norms, an activation and two residuals are fused.
        assert len(re.findall(r"int8_round.default\(.*, 1e-06\)", code)) == 2
        assert len(re.findall(r"int8_linear.default\(.*float32, (?!activation=None)", code)) == 3
    for grid in (GRIDS[0], GRIDS[7]):
        ours, uncompiled, exact = (run(each, make_inputs(stock, grid))[0] for each in (tower, eager, stock))
        assert relative_error(ours, uncompiled) < 0.3 * relative_error(uncompiled, exact)
        for each in (tower, eager, stock):
            each.load_state_dict({name: x * 0.9 for name, x in stock.state_dict().items()})
    assert graphs() == 1


def test_gradients_pass_through_a_compiled_block():
    _, eager = stock_and_copy()
    tower = vitops.compile(copy.deepcopy(vitops.quantize(eager)), fullgraph=True, backend="aot_eager")
    assert relative_error(*(gradients(each, make_inputs(eager)) for each in (tower, eager))) < 0.01


@torch.no_grad()
def test_an_exported_program_holds_int8_weights():
    _, tower = stock_and_copy()
    file = io.BytesIO()
    torch.export.save(vitops.export(vitops.quantize(tower)), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    held = program.state_dict | program.constants
    assert {x.codes.dtype for name, x in held.items() if "blocks." in name and x.dim() == 2} == {torch.int8}
    for grid in (GRIDS[3], GRIDS[8]):
        inputs = make_inputs(tower, grid)
        assert relative_error(program.module()(*inputs)["pooler_output"], run(tower, inputs).pooler_output) < 0.005


def with_torchao(module):
    torchao = pytest.importorskip("torchao.quantization", exc_type=ImportError)
    torchao.quantize_(module, torchao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return module


@on_a_cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_torchaos_layer_keeps_its_values(dtype, monkeypatch):
    torch.manual_seed(0)
    layer, x = with_torchao(torch.nn.Sequential(torch.nn.Linear(64, 40).to(dtype))), torch.randn(1700, 64).to(dtype)
    compiled = torch.compile(layer, backend="vitops", fullgraph=True)
    assert "vitops.int8_linear" in run_and_get_code(compiled, x)[1][0]
    for isa in range(library.load().isa, -1, -1):
        monkeypatch.setattr(library.load(), "isa", isa)
        assert_near(compiled(x), layer(x), 1e-5 if dtype == torch.float32 else 2**-5)


@on_a_cpu
@torch.no_grad()
def test_without_vnni_torchaos_tower_never_meets_pytorchs_slow_product(graphs, monkeypatch):
    monkeypatch.setattr(library.load(), "vnni_isas", set())
    exact, stock = stock_and_copy()
    tower = vitops.compile(copy.deepcopy(with_torchao(stock)), fullgraph=True)
    for grid in (GRIDS[0], GRIDS[8]):
        ours, theirs, right = (run(each, make_inputs(exact, grid)).pooler_output for each in (tower, stock, exact))
        assert (ours - right).norm() <= 1.2 * (theirs - right).norm()
    assert graphs() == 1
    with profile() as calls, mock.patch.object(int8, "whole_product", wraps=int8.whole_product) as uncompiled:
        run(tower, make_inputs(exact))
    names = [each.name for each in calls.events()]
    assert names.count("vitops::int8_linear") == 5 * len(blocks_of(tower))
    assert names.count("aten::_int_mm") == uncompiled.call_count == 2  # The merger's calls are taken over as they come.
