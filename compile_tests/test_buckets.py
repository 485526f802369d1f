"""`mode="reduce-overhead"`. With no GPU, a graph is the list of ops that ran, replayed on the same buffers."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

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
from vitops.integrations.transformers import graphs, recorder
from vitops.integrations.transformers.compile import obstacles


class CpuRecorder:
    device_type = "cpu"

    def __init__(self, device):
        self.in_turn = nullcontext

    def record(self, function):
        with torch.compiler.set_stance("force_eager"), Graph(may_read=False) as graph:
            outputs = function()
        return graph.replay, outputs


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Has one entry for each replay."""
    log, base = [], recorder.Recorder if DEVICE == "cuda" else CpuRecorder

    class Logging(base):
        def record(self, function):
            replay, outputs = super().record(function)
            return lambda: log.append(replay()), outputs

    monkeypatch.setattr(recorder, "Recorder", Logging)
    monkeypatch.setattr(obstacles, "dispatch_modes", int)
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


def test_the_modes_under_inductor(replays):
    tower_check.buckets(torch.float32, torch.device(DEVICE))
    assert len(replays) == 5


def test_an_earlier_nan_does_not_stay_in_the_padding(replays):
    stock, tower = captured()
    pixels, grid = make_inputs(stock, [(1, 8, 8)])
    assert warm(tower, (pixels * torch.nan, grid)).pooler_output.isnan().all()
    inputs = make_inputs(stock, [(1, 3, 2)])
    assert_near(run(tower, inputs), run(stock, inputs))
    assert len(replays) == 2


CHANGES = {
    "weights in place": lambda tower: tower.blocks[1].mlp.up_proj.weight.mul_(2),
    "new memory": lambda tower: setattr(w := tower.blocks[1].mlp.up_proj.weight, "data", 2 * w),
    "assigned": lambda tower: tower.load_state_dict({k: 2 * v for k, v in tower.state_dict().items()}, assign=True),
    "a number": lambda tower: setattr(tower.blocks[0].attn, "scaling", 0.9),
    "a module": lambda tower: setattr(tower.blocks[0], "mlp", nn.Tanh()),
    "a hook": lambda tower: tower.merger.register_forward_hook(lambda module, args, out: 2 * out),
    "the config": lambda tower: setattr(tower.config, "output_hidden_states", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_by_the_next_call(change):
    stock, tower = captured()
    inputs = make_inputs(stock)
    warm(tower, inputs)
    for each in (stock, tower):
        CHANGES[change](each)
    for _ in range(3):
        assert_near(run(tower, inputs), run(stock, inputs))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
def test_hidden_states(name):
    stock, tower = captured(name)
    inputs = make_inputs(stock)
    for wanted in (False, False, True, True, True, False):
        assert_near(*(run(each, inputs, output_hidden_states=wanted) for each in (tower, stock)))


def test_what_runs_uncaptured(replays):
    stock, tower = captured()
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

    monkeypatch.setattr(recorder.Recorder, "record", refuse)
    stock, tower = captured()
    inputs = make_inputs(stock)
    with one_warning("a capture failed (operation not permitted when stream is capturing)"):
        for _ in range(4):
            assert_near(run(tower, inputs), run(stock, inputs))
