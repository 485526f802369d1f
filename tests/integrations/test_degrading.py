"""A packed tower that is not as its row expects, or has no row, gets our attention alone, with one warning."""

import copy
import sys

import pytest
import torch

import vitops
from tests.support.towers import assert_near, gradients, make_inputs, make_tower, one_warning, run, stock_and_copy
from vitops.integrations.transformers import families

DIFFERS = "gets our attention alone, and runs uncompiled, because Qwen2_5_VisionTransformerPretrainedModel in"


def test_what_is_no_module():
    for verb in (vitops.patch, vitops.unpatch, vitops.compile, vitops.export, vitops.describe):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
            verb("Qwen/Qwen2.5-VL-3B-Instruct")


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("rotate_half", lambda stock: lambda x: -stock(x)),
        ("get_vision_position_ids", lambda stock: lambda *args, kwargs: stock(*args) * (1 if kwargs else 2)),
    ],
)
@pytest.mark.parametrize("verb", [vitops.patch, vitops.compile])
def test_a_transformers_whose_tower_differs(monkeypatch, name, changed, verb, our_calls):
    good, (stock, tower) = make_tower("qwen2_vl"), stock_and_copy()
    source, inputs = sys.modules[type(tower).__module__], make_inputs(stock)
    monkeypatch.setattr(source, name, changed(getattr(source, name)))
    with one_warning(DIFFERS):
        model = verb(verb(torch.nn.ModuleList([good, tower])))
    our_calls.clear()
    assert_near(gradients(tower, inputs), gradients(stock, inputs))
    assert len(our_calls) == 2
    assert vitops.describe(model).count("attention patched") == 1
    assert DIFFERS in vitops.describe(model)
    with pytest.raises(ValueError, match=r"cannot export this tower, because .* is not what vitops expects"):
        vitops.export(tower)


def test_a_tower_of_tiles_that_differs(monkeypatch):
    stock, tower = stock_and_copy("idefics3")
    monkeypatch.setattr("vitops.integrations.transformers.marks.real_keys", lambda mask: mask[:, 0, 0] | True)
    with one_warning("gives other outputs"):
        vitops.patch(tower)
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))


@pytest.mark.parametrize("verb", [vitops.patch, vitops.compile])
def test_a_packed_tower_with_no_row(monkeypatch, verb, our_calls):
    stock = make_tower()
    inputs, tower = make_inputs(stock), copy.deepcopy(stock)
    monkeypatch.setattr(families, "_BY_CLASS", {})
    with one_warning("vitops has no row for the packed attention Qwen2_5_VLVisionAttention"):
        assert_near(verb(tower)(*inputs), stock(*inputs))
    assert len(our_calls) == 2
    assert "warned: a tower gets our attention alone" in vitops.describe(tower)
    with pytest.raises(ValueError, match="does not hold, a tower of a family that vitops exports"):
        vitops.export(tower)
    assert all(each.config is tower.config for each in vitops.unpatch(tower).modules() if hasattr(each, "config"))
