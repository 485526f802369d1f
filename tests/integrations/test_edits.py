"""Nothing that a user does to a tower is dropped, before `patch` or after it."""

import copy
from contextlib import ExitStack

import pytest
import torch

import vitops
from tests.support import edits
from tests.support.towers import (
    FAMILY_NAMES,
    ONE_OF_EACH_LAYOUT,
    assert_near,
    attention_of,
    blocks_of,
    gradients,
    make_inputs,
    make_tower,
    one_warning,
    rotary_of,
    run,
    stock_and_copy,
)


@pytest.mark.filterwarnings("ignore:vitops")
@pytest.mark.parametrize("name", ONE_OF_EACH_LAYOUT)
@torch.no_grad()
def test_every_edit_in_every_kind_of_row(name):
    plain = make_tower(name)
    inputs, patched = make_inputs(plain), vitops.patch(copy.deepcopy(plain))
    for edit in edits.edits_for(plain):
        stock, before, after = copy.deepcopy(plain), copy.deepcopy(plain), copy.deepcopy(patched)
        for tower in (stock, before, after):
            edit(tower)
        expected = run(stock, inputs)
        assert not torch.allclose(expected[0], run(plain, inputs)[0], atol=1e-4), edit.__name__
        assert_near(run(after, inputs), expected)
        if name in ("qwen2_5_vl", "paddleocr_vl", "idefics3"):  # patching takes longer than the rest
            assert_near(run(vitops.patch(before), inputs), expected)


@pytest.mark.parametrize("edit", edits.OF_ROTARY)
def test_edits_to_rotary_and_offsets_keep_our_attention(edit):
    tower = vitops.patch(make_tower())
    edit(tower)
    assert vitops.explain(run, tower, make_inputs(tower)).backend


def test_frequencies_that_learn():
    stock, tower = stock_and_copy()
    vitops.patch(tower)
    for each in (stock, tower):
        rotary_of(each).inv_freq = torch.nn.Parameter(rotary_of(each).inv_freq.clone())
        gradients(each, make_inputs(each))
    assert_near(rotary_of(tower).inv_freq.grad, rotary_of(stock).inv_freq.grad, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:vitops.*more than hide padding")  # Pixtral's dense mask
@pytest.mark.parametrize("name", FAMILY_NAMES)
@torch.no_grad()
def test_hooks_see_stocks_arguments(name):
    def seen_by(tower):
        seen = []
        with ExitStack() as hooks:  # transformers shares some activation modules among its models
            for module in tower.modules():
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda _, *given: seen.append(given), with_kwargs=True)
                )
            run(tower, make_inputs(tower))
        return torch.utils._pytree.tree_flatten(seen)

    stock, tower = stock_and_copy(name)
    (ours, our_form), (theirs, their_form) = seen_by(vitops.patch(tower)), seen_by(stock)
    assert len(ours) == len(theirs)
    assert our_form == their_form
    for a, b in zip(ours, theirs, strict=True):
        assert_near(a, b) if isinstance(b, torch.Tensor) else torch.testing.assert_close(a, b)


def test_a_global_hook_sees_stocks_arguments():
    tower, seen = vitops.patch(make_tower("idefics3")), []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda _, args: seen.extend(args)):
        run(tower, make_inputs(tower))
    assert {type(each) for each in seen} == {torch.Tensor}


@pytest.mark.parametrize("before", [True, False])
def test_another_attention_is_left_as_it_is_with_a_warning(before):
    stock, tower = stock_and_copy()
    inputs = make_inputs(stock)
    edits.gate_attention(stock)
    with one_warning("GatedAttention.forward has been replaced"):
        edits.gate_attention(tower if before else vitops.patch(tower))
        for _ in range(2):
            assert_near(run(vitops.patch(tower), inputs), run(stock, inputs))


def test_a_class_that_is_changed_after_patch(monkeypatch):
    stock, tower = stock_and_copy()
    vitops.patch(tower)
    kind = type(attention_of(blocks_of(stock)[0]))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: forward(*args, **kwargs) * 2)
    with one_warning("VisionAttention.forward has been replaced"):
        assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))


def test_patching_again_takes_in_a_new_block():
    tower = vitops.patch(make_tower())
    edits.swap_in_a_stock_block(tower)
    assert "block 0: attention not patched" in vitops.describe(tower)
    assert "blocks 0-1: attention patched" in vitops.describe(vitops.patch(tower))


@pytest.mark.parametrize("attention_only", [False, True])
def test_a_users_own_attention_implementation(attention_only):
    transformers = pytest.importorskip("transformers")
    transformers.AttentionInterface.register("values_only", lambda _, q, k, v, **options: (v.transpose(1, 2), None))
    stock, tower = stock_and_copy(attn_implementation="values_only")
    with one_warning("'values_only' is not one of transformers' own"):
        vitops.patch(tower, attention_only=attention_only)
        assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))


@pytest.mark.parametrize(("name", "attention_only"), [("glm4v", False), ("glm4v", True), ("idefics3", False)])
def test_attention_dropout(name, attention_only):
    stock, tower = stock_and_copy(name, attention_dropout=0.3)
    vitops.patch(tower, attention_only=attention_only)
    inputs = make_inputs(stock)
    assert vitops.explain(run, tower, inputs).backend

    def seeded_gradients(model):
        torch.manual_seed(0)
        return gradients(model.train(), inputs)

    with one_warning("dropout"):
        assert_near(seeded_gradients(tower), seeded_gradients(stock))
