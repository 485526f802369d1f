"""Whatever a rewrite stands in for still runs if a user replaces it, before `patch` or after a pass."""

import sys

import pytest
import torch
import torch.nn.functional as F

import vitops
from tests.support import replacements
from tests.support.towers import GRIDS, assert_near, gradients, make_inputs, one_warning, run, stock_and_copy


def by_name(tower):
    vitops.register_attention()
    tower.set_attn_implementation("vitops")
    return tower


WAYS = {
    "patch": vitops.patch,
    "compile": lambda tower: vitops.compile(tower, backend="eager"),
    "attention only": lambda tower: vitops.patch(tower, attention_only=True),
    "by name": by_name,
}


@pytest.mark.filterwarnings("ignore:vitops")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_early", [True, False], ids=["before", "after a pass"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
@torch.no_grad()
def test_each_replacement_runs(name, is_early, way, our_calls, small_calls_reach_our_op):
    stock, tower = stock_and_copy(name)
    inputs = make_inputs(stock)
    plain = run(stock, inputs)
    for replacement in replacements.for_tower(stock):
        if not is_early:
            run(WAYS[way](tower), inputs)
        with replacement(stock):
            expected = run(stock, inputs)
            assert not torch.allclose(expected[0], plain[0], atol=1e-4), replacement.__name__
            assert_near(run(WAYS[way](tower) if is_early else tower, inputs), expected)
        our_calls.clear()
        assert_near(run(WAYS[way](tower) if is_early else tower, inputs), plain)
        assert our_calls


@torch.no_grad()
def test_a_replaced_rotary_function_keeps_our_attention_one_graph_and_export(our_calls):
    stock, tower = stock_and_copy()
    counts = torch._dynamo.utils.counters["stats"]
    with (
        replacements.no_rotary(stock),
        one_warning("apply_rotary_pos_emb_vision has been replaced"),
    ):
        before = counts["unique_graphs"]
        vitops.compile(tower, backend="eager", fullgraph=True)
        our_calls.clear()
        for grid in GRIDS[:3]:
            assert_near(run(tower, make_inputs(stock, grid)), run(stock, make_inputs(stock, grid)))
        assert (len(our_calls), counts["unique_graphs"] - before) == (6, 1)
        assert_near(vitops.export(tower).module()(*make_inputs(stock)), dict(run(stock, make_inputs(stock))))


@pytest.mark.filterwarnings("ignore:vitops")
@pytest.mark.parametrize(
    "replacement", [replacements.no_rotary, replacements.doubled_positions, replacements.sharper_sdpa]
)
@torch.no_grad()
def test_a_whole_graph_notices(replacement):
    stock, tower = stock_and_copy()
    whole, inputs = torch.compile(vitops.patch(tower), backend="eager"), make_inputs(stock)
    whole(*inputs)
    with replacement(stock):
        assert_near(whole(*inputs), stock(*inputs))
    torch._dynamo.reset()


def test_describe_and_export_name_what_was_replaced():
    stock, tower = stock_and_copy()
    cause = "torch.nn.functional.scaled_dot_product_attention has been replaced: put it back"
    with replacements.sharper_sdpa(stock), one_warning(cause):
        assert_near(gradients(vitops.patch(tower), make_inputs(stock)), gradients(stock, make_inputs(stock)))
        assert f"did not reach our op, because {cause}" in vitops.describe(tower)
        with pytest.raises(ValueError, match=cause):
            vitops.export(tower)


@pytest.mark.filterwarnings("ignore:vitops")
@torch.no_grad()
def test_a_replaced_convolution_and_eager_function(monkeypatch):
    stock, tower = stock_and_copy(attn_implementation="eager")
    source, convolve = sys.modules[type(stock).__module__], F.conv3d
    vitops.patch(tower)
    monkeypatch.setattr(F, "conv3d", lambda *args: convolve(*args).abs())
    monkeypatch.setattr(source, "repeat_kv", lambda x, count: 2 * x)
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))
    monkeypatch.undo()
    monkeypatch.setattr(F, "linear", lambda *args, linear=F.linear: linear(*args).tanh())
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))


def test_an_attention_class_that_is_wrapped_before_patch(monkeypatch):
    stock, tower = stock_and_copy()
    kind = type(stock.blocks[0].attn)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: 2 * forward(*args, **kwargs))
    with one_warning("VisionAttention.forward has been replaced"):
        assert_near(run(vitops.patch(tower), make_inputs(stock)), run(stock, make_inputs(stock)))


@pytest.mark.parametrize("backend", ["sdpa", "reference"])
def test_our_ops_never_call_a_replacement(backend):
    q, offsets = torch.randn(9, 2, 8), torch.tensor([0, 4, 9])
    expected = vitops.varlen_attention(q, q, q, offsets)
    with replacements.sharper_sdpa(None), vitops.use_backend(backend):
        torch.testing.assert_close(vitops.varlen_attention(q, q, q, offsets), expected)
