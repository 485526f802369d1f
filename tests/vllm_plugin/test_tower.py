"""vLLM's own Qwen2.5-VL tower, narrow and with random weights."""

import pytest
import torch

from tools.vllm_tower import configured, plugin_on, random_pixels, random_tower
from vitops.testing._accuracy import assert_accurate

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("vllm_world")]

SIZES = {"hidden_size": 160, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64}
PACKS = [[[1, 18, 22], [2, 6, 10], [1, 2, 2]], [[1, 10, 12], [1, 8, 6]]]
EACH_PASS = {"attention": 2, "rotary": 2}


@torch.no_grad()
def run(tower, grids):
    return tower(random_pixels(grids), grids)


def stock_output(grids, dtype=torch.float32):
    with configured():
        return run(random_tower(dtype, **SIZES), grids)


@pytest.mark.parametrize("grids", PACKS, ids=["images and video", "images"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_same_outputs(dtype, grids, kernel_calls):
    exact, stock = stock_output(grids, torch.float64), stock_output(grids, dtype)
    assert not kernel_calls
    with configured(), plugin_on():
        ours = run(random_tower(dtype, **SIZES), grids)
    assert_accurate("out", ours, exact, stock)
    assert kernel_calls == EACH_PASS


@torch.no_grad()
def test_the_padded_buffers_of_a_cuda_graph():
    grids = PACKS[1]
    with configured(), plugin_on():
        tower = random_tower(torch.float32, **SIZES)
    given = {"pixels": random_pixels(grids), **tower.prepare_encoder_metadata(grids)}
    spare_rows = {"pixels": 16, "rotary_pos_emb_cos": 16, "rotary_pos_emb_sin": 16, "window_index": 4}
    for name, count in (spare_rows | {"cu_seqlens": 3, "cu_window_seqlens": 5}).items():
        given[name] = torch.cat([given[name], given[name].new_zeros(count, *given[name].shape[1:])])
    torch.testing.assert_close(tower(given["pixels"], None, encoder_metadata=given), stock_output(grids))


def test_no_graph_break_and_no_recompile():
    with configured(custom_ops=["none"]), plugin_on():
        tower = random_tower(torch.float32, **SIZES)
    graphs = []

    def backend(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    torch.compiler.reset()
    for block in tower.blocks:
        block.forward = torch.compile(block.forward, backend=backend, fullgraph=True, dynamic=True)
    torch.testing.assert_close(run(tower, PACKS[0]), stock_output(PACKS[0]))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(run(tower, PACKS[1]), stock_output(PACKS[1]))
    ours = {tuple(target for target in targets if "vitops" in target) for targets in graphs}
    assert ours == {("vitops.rotary.default", "vitops.varlen_attention.default")}


def test_under_vllms_own_compilation(kernel_calls):
    """vLLM turns its custom ops off, compiles with Inductor and drops every guard."""
    from vllm.compilation.counter import compilation_counter
    from vllm.forward_context import set_forward_context

    expected = [stock_output(grids) for grids in PACKS]
    torch.compiler.reset()
    models_seen = compilation_counter.num_models_seen
    with plugin_on(), configured(mode=3, compile_mm_encoder=True) as config, set_forward_context(None, config):
        tower = random_tower(torch.float32, **SIZES)
        torch.testing.assert_close([run(tower, grids) for grids in PACKS], expected)
    assert "none" in config.compilation_config.custom_ops
    assert compilation_counter.num_models_seen > models_seen
    assert kernel_calls == {"attention": 4, "rotary": 4}


def test_the_compile_cache_tells_on_from_off():
    from vllm.compilation.caching import aot_compile_hash_factors

    with configured() as config:
        off = aot_compile_hash_factors(config)
        with plugin_on():
            assert aot_compile_hash_factors(config) != off
        assert aot_compile_hash_factors(config) == off
