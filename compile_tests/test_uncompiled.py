"""Under `vitops.compile`, what cannot be compiled runs as it is, with one warning."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import vitops
from tests.support import edits
from tests.support.towers import (
    DEVICE,
    GRIDS,
    assert_near,
    blocks_of,
    gradients,
    make_inputs,
    make_tower,
    one_warning,
    run,
    stock_and_copy,
)

KINDS = ["qwen2_5_vl", "idefics3"]


def add_dora(tower):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["qkv", "k_proj"], init_lora_weights=False, use_dora=True)
    peft.inject_adapter_in_model(config, tower)


def checkpoint_with_offload(tower):
    enable = getattr(tower, "activation_checkpointing_enable", tower.gradient_checkpointing_enable)
    if "offload" not in inspect.signature(enable).parameters:
        pytest.skip("this transformers cannot offload checkpoints")
    enable(offload=True)
    tower.train()


def branch_on_values(tower):
    for block in blocks_of(tower):
        edits.subclass(block.mlp, "Branching", forward=lambda self, x: x if x.sum() > 0 else -x)


def check_outcome(stock, tower, graphs, expected_graphs):
    """With no graph expected, there must be one warning and one attempt. Otherwise there must be no warning."""
    attempts = []
    with nullcontext() if expected_graphs else one_warning("a block runs uncompiled, because torch.compile cannot"):
        for grid in (GRIDS[0], GRIDS[2]):
            exact = gradients(stock.double(), make_inputs(stock, grid)).float()
            assert_near(gradients(tower, make_inputs(tower, grid)), exact)
            attempts.append(torch._dynamo.utils.counters["frames"]["total"])
    assert attempts[0] == attempts[1]
    assert graphs() == expected_graphs
    assert ("last ran uncompiled" in vitops.describe(tower)) == (not expected_graphs)


@pytest.mark.parametrize(("name", "options"), [("qwen2_5_vl", {}), ("idefics3", {"fullgraph": False})])
def test_what_dynamo_cannot_trace(name, options, graphs):
    stock, tower = stock_and_copy(name)
    branch_on_values(stock), branch_on_values(tower)
    check_outcome(stock, vitops.compile(tower, backend="aot_eager", **options), graphs, 0)


# Under an adapter, the first block's input alone needs no gradient, and so it has a graph of its own.
@pytest.mark.parametrize(("change", "graphs_if_traced"), [(add_dora, 2), (checkpoint_with_offload, 1)])
def test_what_some_releases_can_trace_is_compiled_just_where_they_can(change, graphs_if_traced, graphs):
    stock, tower = stock_and_copy("idefics3")
    change(stock), change(tower)
    try:
        block, states = blocks_of(stock)[0], torch.ones(2, 5, 48, device=DEVICE, requires_grad=True)
        torch.compile(lambda x: block.forward(x, None), fullgraph=True, backend="aot_eager")(states)
    except Exception:
        graphs_if_traced = 0
    torch._dynamo.utils.counters.clear()
    check_outcome(stock, vitops.compile(tower, backend="aot_eager"), graphs, graphs_if_traced)


def test_an_explicit_fullgraph_raises():
    _, tower = stock_and_copy()
    branch_on_values(tower)
    with pytest.raises(RuntimeError, match=r"(?i)data.dependent"):
        run(vitops.compile(tower, fullgraph=True), make_inputs(tower))


@pytest.mark.skipif(DEVICE != "cpu", reason="these layers run only on a CPU")
@pytest.mark.parametrize("quantise_first", [True, False])
@torch.no_grad()
def test_quantize_dynamic(quantise_first):
    quantise = pytest.importorskip("torch.ao.quantization").quantize_dynamic
    stock, tower = stock_and_copy()
    tower = vitops.compile(quantise(tower)) if quantise_first else quantise(vitops.compile(tower))
    with one_warning("torch.compile cannot take it"):
        for grid in GRIDS[:2]:
            inputs = make_inputs(stock, grid)
            # A last bit's difference can move a value to the next of 256 steps.
            assert_near(run(tower, inputs), run(quantise(stock), inputs), tolerance=0.03)


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_flop_counter(name, graphs, small_calls_reach_our_op):
    stock, tower = make_tower(name, attn_implementation="eager"), make_tower(name)  # SDPA on a CPU counts for nothing
    inputs, totals = make_inputs(stock, GRIDS[7]), []
    vitops.compile(tower, backend="eager")
    with one_warning("FlopCounterMode"):
        for each in (stock, tower):
            with FlopCounterMode(display=False) as counter:
                run(each, inputs)
            totals.append(counter.get_total_flops())
    assert totals[0] == totals[1]
    assert graphs() == 0
    run(tower, inputs)
    assert graphs() == 1


def test_a_compiler_that_fails():
    def no_toolchain(graph, inputs):
        raise RuntimeError("No working C++ compiler found\nand more")

    stock, tower = stock_and_copy()
    with one_warning("No working C++ compiler found"):
        assert_near(
            run(vitops.compile(tower, backend=no_toolchain), make_inputs(stock)), run(stock, make_inputs(stock))
        )


def test_a_kernel_that_fails_while_running_raises():
    def broken(graph, inputs):
        return lambda *args: 1 / 0

    _, tower = stock_and_copy()
    with pytest.raises(ZeroDivisionError):
        run(vitops.compile(tower, backend=broken), make_inputs(tower))


def block_arguments(tower):
    """What the tower gives its first block."""
    seen = []
    with blocks_of(tower)[0].register_forward_pre_hook(lambda _, *given: seen.append(given), with_kwargs=True):
        run(tower, make_inputs(tower))
    return seen[0]


@torch.no_grad()
def test_a_block_called_by_position_and_with_bad_input(graphs):
    stock, tower = stock_and_copy()
    (hidden,), keywords = block_arguments(stock)
    block, arguments = (
        vitops.compile(tower, backend="eager").blocks[0],
        [keywords["cu_seqlens"], keywords["position_embeddings"]],
    )
    with pytest.raises(RuntimeError, match="must match the size"):  # stock's own error, and no warning
        block(hidden[:, :40], *arguments)
    assert_near(block(hidden, *arguments), stock.blocks[0](hidden, *arguments))
    run(tower, make_inputs(tower))
    assert graphs() == 1


@pytest.mark.parametrize("name", ["qwen2_5_vl", "minimax_m3_vl"])
@torch.no_grad()
def test_a_subclass_gets_its_own_keyword(name, graphs):
    stock, tower = stock_and_copy(name)
    edits.gate_a_block(stock), edits.gate_a_block(tower)
    vitops.compile(tower, backend="eager")
    for grid in GRIDS[:5]:
        inputs = make_inputs(stock, grid)
        assert_near(run(tower, inputs, gate=0.25), run(stock, inputs, gate=0.25))
    assert not torch.allclose(run(stock, inputs, gate=0.25)[0], run(stock, inputs)[0], atol=0.01)
    assert graphs() == 2


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it is a device-side assertion")
@torch.no_grad()
def test_short_offsets_in_one_graph():
    tower = vitops.patch(make_tower())
    (hidden,), keywords = block_arguments(tower)
    compiled = torch.compile(tower.blocks[0].attn, fullgraph=True)
    with pytest.raises(RuntimeError, match="cu_seqlens does not run from 0 to the count of tokens"):
        compiled(hidden, keywords["cu_seqlens"][:-1], keywords["position_embeddings"])


@pytest.mark.parametrize("name", KINDS)
def test_eight_threads_race_the_first_call(name, graphs):
    stock, tower = stock_and_copy(name)
    vitops.compile(tower, backend="aot_eager")
    inputs, start = [make_inputs(stock, grid) for grid in GRIDS[:8]], threading.Barrier(8)

    @torch.no_grad()
    def call(each):
        start.wait()
        return run(tower, each, output_hidden_states=True)

    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(call, inputs))
    for each, output in zip(inputs, outputs, strict=True):
        assert_near(output, run(stock, each, output_hidden_states=True))
    assert graphs() == 1
