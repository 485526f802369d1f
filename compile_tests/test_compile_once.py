"""`vitops.compile`."""

import copy
import pickle

import pytest
import torch

import vitops
from tests.support.towers import (
    DEVICE,
    GRID_NAMES,
    GRIDS,
    ONE_OF_EACH_LAYOUT,
    assert_near,
    every_family,
    gradients,
    make_inputs,
    make_tower,
    one_warning,
    run,
    stock_and_copy,
)
from vitops.kernels.known_offsets import known

LARGE = [(1, 40, 30)]  # past the sizes at which Inductor changes how it sums


@pytest.mark.parametrize("name", every_family())
def test_compiles_once(name, graphs, our_calls):
    stock, tower = stock_and_copy(name)
    compiled = vitops.compile(tower)
    our_calls.clear()
    with torch.no_grad():
        for grid in [GRIDS[3], *GRIDS, LARGE]:  # the smallest image first
            inputs = make_inputs(stock, grid)
            assert_near(run(compiled, inputs), run(stock, inputs))
            assert graphs() <= 1  # a single token runs uncompiled
        # What the host knows of the offsets reaches the kernel through Inductor's code.
        assert all(known(call.cu_seqlens).values == call.cu_seqlens.unique().tolist() for call in our_calls)
        assert our_calls
        if name in GRID_NAMES:
            assert run(compiled, make_inputs(stock, [])).last_hidden_state.numel() == 0
    assert graphs() == 1


@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH_LAYOUT if name not in GRID_NAMES])
def test_each_layout_traces_once_and_trains(name, graphs):
    stock, tower = stock_and_copy(name)
    vitops.compile(tower, backend="eager", fullgraph=True)
    for grid in (GRIDS[0], GRIDS[2], GRIDS[5]):
        inputs = make_inputs(stock, grid)
        assert_near(gradients(tower, inputs), gradients(stock, inputs))
    assert graphs() == 1


def test_training_on_tiles_compiles_once(graphs):
    stock, tower = stock_and_copy("idefics3")
    compiled = vitops.compile(tower.train())
    for grid in [GRIDS[0], GRIDS[3], LARGE]:
        inputs = make_inputs(stock, grid)
        assert_near(gradients(compiled, inputs), gradients(stock, inputs))
    assert graphs() == 1


def test_depth_mode_and_stray_keywords_add_no_graph(graphs):
    tower = vitops.compile(make_tower(depth=12, fullatt_block_indexes=[3, 11]), backend="eager")
    with torch.no_grad():
        run(tower, make_inputs(tower))
        run(tower.train(), make_inputs(tower), use_cache=True)
    assert graphs() == 1


def test_outlives_dynamos_recompile_limit():
    compiled = vitops.compile(make_tower(), backend="eager")
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        compiled.to(dtype)
        for grad, autocast in ((False, False), (True, False), (False, True)):
            with torch.set_grad_enabled(grad), torch.autocast(DEVICE, enabled=autocast, dtype=torch.bfloat16):
                assert run(compiled, make_inputs(compiled)).pooler_output.isfinite().all()


@torch.no_grad()
def test_hooks_inside_a_block_run(graphs):
    stock, tower = stock_and_copy()
    compiled, inputs = vitops.compile(tower, backend="eager"), make_inputs(stock)
    run(compiled, inputs)
    for each in (stock, tower):
        each.blocks[1].mlp.register_forward_hook(lambda module, args, output: output * 0)
        each.blocks[0].attn.qkv.register_forward_pre_hook(lambda module, args: args[0] * 2)
    with one_warning("hooks inside"):
        assert_near(run(compiled, inputs), run(stock, inputs))
    assert graphs() == 1


@torch.no_grad()
def test_an_offloaded_tower():
    accelerate = pytest.importorskip("accelerate")
    stock, tower = stock_and_copy()
    compiled = vitops.compile(accelerate.cpu_offload(tower, torch.device(DEVICE)), backend="eager", mode="default")
    with one_warning("offloaded"):
        assert_near(run(compiled, make_inputs(stock)), run(stock, make_inputs(stock)))


def test_a_bad_grid():
    tower = vitops.compile(make_tower(), backend="eager")
    with pytest.raises(ValueError, match="grid_thw must add up"):
        tower(make_inputs(tower)[0], torch.tensor([[1, 2, 2]]))


def test_options_reach_torch_compile():
    seen = []

    def backend(graph, inputs):
        seen.append(graph)
        return graph

    tower = vitops.compile(make_tower(), backend=backend)
    run(tower, make_inputs(tower))
    assert len(seen) == 1


def test_a_bad_option_changes_nothing():
    tower = make_tower()
    with pytest.raises(TypeError, match="fulgraph"):
        vitops.compile(tower, fulgraph=True)
    assert "forward" not in vars(tower)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "paddleocr_vl", "idefics3"])
def test_hidden_states_after_a_plain_call(name, graphs):
    stock, tower = stock_and_copy(name)
    compiled, inputs = vitops.compile(tower, backend="eager"), make_inputs(stock)
    with torch.no_grad():
        for options in ({}, {"output_hidden_states": True}, {"return_dict": False}):
            assert_near(run(compiled, inputs, **options), run(stock, inputs, **options))
    assert graphs() == 1


def test_copies_stay_compiled_on_their_own_weights(graphs):
    stock, tower = stock_and_copy()
    compiled, inputs = vitops.compile(tower, backend="eager"), make_inputs(stock)
    with torch.no_grad():
        run(compiled, inputs)
        copies = [copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))]
        for parameter in compiled.parameters():
            parameter.zero_()
        for each in copies:
            assert_near(run(each, inputs), run(stock, inputs))
        assert graphs() == 3
        assert torch.equal(run(vitops.unpatch(copies[0]), inputs).pooler_output, run(stock, inputs).pooler_output)


def test_mixture_of_experts_blocks():
    layers = {1: {"num_local_experts": 4, "num_experts_per_tok": 2}}
    stock, tower = stock_and_copy("dots3_note", mlp_layer_types=["dense", "sparse"], per_layer_config=layers)
    compiled = vitops.compile(tower, backend="aot_eager")
    with torch.no_grad():
        for grid in GRIDS[:4]:
            inputs = make_inputs(stock, grid)
            assert_near(run(compiled, inputs), run(stock, inputs))
