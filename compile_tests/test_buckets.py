"""`mode="reduce-overhead"`. With no GPU, a graph is the list of ops that ran, replayed on the same buffers."""

import copy
import gc
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import vitops
from tests.support.graphs import Graph
from tests.support.packs import DEVICE
from tests.support.towers import (
    GRID_NAMES,
    GRIDS,
    assert_near,
    blocks_of,
    every_family,
    gradients,
    make_inputs,
    one_warning,
    run,
    stock_and_copy,
)
from vitops.cli.check import tower as tower_check
from vitops.integrations import watching
from vitops.integrations.blocks import block
from vitops.integrations.blocks.compiler import Compiler
from vitops.integrations.transformers import graphs
from vitops.kernels import dispatch
from vitops.kernels.choice import registry


class CpuRecorder:
    device_type = "cpu"

    def __init__(self, device):
        self.in_turn = nullcontext

    def record(self, function):
        function()  # As on a GPU, a first run compiles what the capture needs.
        # Under a dispatch mode such as this stand-in, torch 2.9 compiles any function anew for every call.
        stance = "default" if torch.__version__ < "2.10" else "fail_on_recompile"
        with torch.compiler.set_stance(stance), Graph(may_read=False) as graph:
            outputs = function()
        return graph.replay, outputs


def run_compiled(compiler, block, args, kwargs, uncompiled, run=Compiler.run):
    return run(compiler, block, args, kwargs, lambda: pytest.fail("a block was captured uncompiled"))


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """The list has one entry for each replay."""
    log, base = [], graphs.Recorder if DEVICE == "cuda" else CpuRecorder

    class Logging(base):
        def record(self, function):
            with mock.patch.object(Compiler, "run", run_compiled):
                replay, outputs = super().record(function)
            return lambda: log.append(replay()), outputs

    monkeypatch.setattr(graphs, "Recorder", Logging)
    monkeypatch.setattr(block, "_BLOCKS_COMPILING", block._BLOCKS_COMPILING & ~watching.DISPATCH_MODES)
    with torch.no_grad():
        yield log


def captured(name="qwen2_5_vl", **changes):
    stock, tower = stock_and_copy(name, **changes)
    return stock, vitops.compile(tower, backend="cudagraphs")


def warm(tower, inputs):
    run(tower, inputs)
    return run(tower, inputs)


@pytest.mark.parametrize("name", every_family())
def test_each_replay_has_stocks_values_and_keeps_them(name, replays):
    stock, tower = captured(name)
    inputs = [make_inputs(stock, grid) for grid in GRIDS if grid != [(1, 1, 1)] or name != "idefics3"]
    outputs = [warm(tower, each) for each in inputs]
    assert len(replays) >= len(inputs) if name in (*GRID_NAMES, "idefics3", "smolvlm") else not replays
    for each, output in zip(inputs, outputs, strict=True):
        assert_near(output, run(stock, each))


@pytest.mark.parametrize("name", every_family(GRID_NAMES))
def test_a_grid_that_keeps_coming_gets_a_graph_of_its_own(name, replays):
    stock, tower = captured(name)
    inputs = make_inputs(stock)
    for index in range(12):
        given = inputs[0] + index, inputs[1]
        assert_near(run(tower, given), run(stock, given))
    assert len(replays) == 11
    assert "CUDA graphs: 2 recorded" in vitops.describe(tower)


@pytest.fixture
def kernels(gpu, monkeypatch):
    """For each call of attention it gets the backend, and whether that had to tidy offsets that it did not know."""
    log, attention = [], dispatch.attention

    def logged(call):
        with Graph() as ops:
            results = attention(call)
        name = registry.choose(call).name
        log.append((name, name == "torch_flash" and any("cummax" in str(node[0]) for node in ops.nodes)))
        return results

    gpu.install("aten"), gpu.add_cudnn(), gpu.add_triton()
    monkeypatch.setattr(dispatch, "attention", logged)
    return log


@pytest.mark.parametrize(
    ("name", "grids", "expected"),
    [
        ("qwen2_5_vl", [[(1, 9, 8)], [(1, 8, 9)], [(1, 5, 7), (1, 6, 6)]], ["triton", "torch_flash"]),
        ("qwen2_5_vl", [[(3, 5, 5)], [(2, 6, 6)], [(4, 5, 4)]], ["triton", "torch_flash"]),
        ("qwen2_vl", [[(1, 2, 3)], [(1, 4, 4)], [(2, 3, 3)]], ["triton", "triton"]),
        ("idefics3", [[(1, 9, 9), (1, 3, 4)], [(1, 9, 9), (1, 5, 2)], [(1, 9, 9), (1, 9, 8)]], ["torch_flash"] * 2),
    ],
)
def test_a_replay_has_the_kernels_of_an_uncaptured_pass(kernels, replays, name, grids, expected):
    stock, tower = (each.bfloat16() for each in captured(name))
    for grid in grids:
        kernels.clear()
        outputs = run(tower, make_inputs(stock, grid))
        assert kernels[-2:] == [(each, False) for each in expected]
        assert_near(outputs, run(stock, make_inputs(stock, grid)), 0.06)
    assert len(replays) == 2


@pytest.mark.parametrize(("name", "grid", "passes"), [("qwen2_vl", [(1, 8, 8)], 9), ("idefics3", [(2, 16, 16)], 2)])
def test_a_shape_that_recurs_keeps_its_kernel(kernels, replays, name, grid, passes):
    stock, tower = (each.bfloat16() for each in captured(name))
    kernels.clear()
    for _ in range(passes):
        outputs = run(tower, make_inputs(stock, grid))
    assert [kernels[0][0], kernels[-1][0], len(replays)] == ["torch_flash", "torch_flash", passes - 1]
    assert_near(outputs, run(stock, make_inputs(stock, grid)), 0.06)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
def test_a_gpu_whose_kernel_needs_lengths_on_the_host(gpu, replays, name):
    gpu.become("sm_75")
    stock, tower = captured(name)
    for grid in [[(1, 4, 6), (1, 2, 3)], [(1, 4, 6), (1, 3, 1)]] * 3:
        assert_near(run(tower, make_inputs(stock, grid)), run(stock, make_inputs(stock, grid)))
    assert len(replays) == 4
    assert gpu.efficient_calls


def test_the_modes_under_inductor(replays, monkeypatch):
    def record(self, function):
        """A dispatch mode cannot see Inductor's own kernels, so this replay runs the function again."""
        outputs = function()
        return lambda: tree_map(torch.Tensor.copy_, dict(outputs), dict(function())), outputs

    monkeypatch.setattr(CpuRecorder, "record", record)
    tower_check.buckets(torch.float32, torch.device(DEVICE))
    assert len(replays) == 5


def test_an_earlier_nan_does_not_stay_in_the_padding(replays):
    stock, tower = captured()
    pixels, grid = make_inputs(stock, [(1, 8, 8)])
    assert warm(tower, (pixels * torch.nan, grid)).pooler_output.isnan().all()
    inputs = make_inputs(stock, [(1, 3, 6)])
    assert_near(run(tower, inputs), run(stock, inputs))
    assert len(replays) == 2


CHANGES = {
    "weights in place": lambda tower: tower.blocks[1].mlp.up_proj.weight.mul_(2),
    "new memory": lambda tower: setattr(w := tower.blocks[1].mlp.up_proj.weight, "data", 2 * w),
    "assigned": lambda tower: tower.load_state_dict({k: v / 2 for k, v in tower.state_dict().items()}, assign=True),
    "a number": lambda tower: setattr(tower.blocks[0].attn, "scaling", 0.9),
    "a module": lambda tower: setattr(tower.blocks[0], "mlp", nn.Tanh()),
    "the config": lambda tower: setattr(tower.config, "output_hidden_states", True),
    "a hook": lambda tower: tower.merger.register_forward_hook(lambda module, args, out: 2 * out),
}


def test_a_change_is_seen_by_the_next_call(replays):
    stock, tower = captured()
    inputs = make_inputs(stock)
    for name, change in CHANGES.items():
        warm(tower, inputs)
        assert replays, f"nothing was replayed before {name}"
        change(stock), change(tower)
        for _ in range(3):
            replays.clear()
            assert_near(run(tower, inputs), run(stock, inputs))
    assert not replays


def test_the_snapshot_keeps_no_weight_alive():
    tower = captured()[1]
    run(tower, make_inputs(tower))
    weights = [weakref.ref(each) for each in tower.blocks[1].parameters()]
    del tower.blocks[1]
    gc.collect()
    assert not any(each() is not None for each in weights)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
def test_hidden_states(name):
    stock, tower = captured(name)
    inputs = make_inputs(stock)
    for wanted in (False, False, True, True, True, False):
        assert_near(*(run(each, inputs, output_hidden_states=wanted) for each in (tower, stock)))


def test_what_runs_uncaptured(replays):
    stock, tower = stock_and_copy()
    vitops.compile(tower, backend="eager", mode="reduce-overhead")
    inputs = make_inputs(stock)
    for context in (torch.enable_grad(), torch.autocast(DEVICE), vitops.use_backend("sdpa")):
        with context:
            warm(tower, inputs)
    for grid in ([(1, 33, 32)], [(1, 1, 2)] * 16):
        assert_near(warm(tower, make_inputs(stock, grid)), run(stock, make_inputs(stock, grid)))
    with torch.enable_grad():
        assert_near(gradients(tower, inputs), gradients(stock, inputs))
    assert not replays


def test_the_count_of_graphs_is_bounded(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    stock, tower = captured()
    for rows in (4, 12, 20):
        assert_near(warm(tower, inputs := make_inputs(stock, [(1, rows, 8)])), run(stock, inputs))
    assert "CUDA graphs: 2 recorded" in vitops.describe(tower)
    assert "CUDA graphs: 0 recorded" in vitops.describe(copy.deepcopy(tower))
    vitops.unpatch(tower)
    assert not any("forward" in vars(each) for each in (tower, *blocks_of(tower)))


def test_a_capture_that_fails_warns_once(monkeypatch):
    def refuse(self, function):
        raise RuntimeError("operation not permitted when stream is capturing\nand more")

    monkeypatch.setattr(graphs.Recorder, "record", refuse)
    stock, tower = captured()
    inputs = make_inputs(stock)
    with one_warning("a capture failed (RuntimeError: operation not permitted when stream is capturing)"):
        for _ in range(4):
            assert_near(run(tower, inputs), run(stock, inputs))
