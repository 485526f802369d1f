"""What cannot be patched rightly is refused by name, before anything changes."""

import sys

import pytest
import torch

import vitops
from tests.support.towers import make_inputs, make_tower, run


def assert_refused(model, cause):
    with pytest.raises(ValueError, match=f"{cause}.*Supported families: qwen2_vl, .*attention_only=True"):
        vitops.patch(model)
    assert not any("_replicate_for_data_parallel" in vars(module) for module in model.modules())


def test_unknown_family():
    assert_refused(torch.nn.Linear(2, 2), "Linear is not, and does not hold, a vision tower that vitops knows")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        vitops.patch("Qwen/Qwen2.5-VL-3B-Instruct")


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("rotate_half", lambda stock: lambda x: -stock(x)),
        ("get_vision_position_ids", lambda stock: lambda *args, kwargs: stock(*args) * (1 if kwargs else 2)),
        ("get_vision_window_index", lambda stock: lambda *args, **options: stock(*args, **options)[:1]),
    ],
)
def test_a_transformers_whose_tower_differs(monkeypatch, name, changed):
    good, tower = make_tower("qwen2_vl"), make_tower()
    source = sys.modules[type(tower).__module__]
    monkeypatch.setattr(source, name, changed(getattr(source, name)))
    assert_refused(torch.nn.ModuleList([good, tower]), r"in transformers \d.* is not what vitops expects")


def test_a_subclass_with_its_own_attention():
    tower = make_tower()
    attention = tower.blocks[1].attn
    attention.__class__ = type("Gated", (type(attention),), {"forward": lambda self, x, **_: x})
    assert_refused(tower, r"Gated\.forward is not transformers' own")


def test_an_instance_that_something_else_has_patched():
    tower = make_tower()
    tower.blocks[0].attn.forward = lambda x, **_: x
    assert_refused(tower, r"VisionAttention\.forward is not transformers' own")


@pytest.mark.parametrize(
    "change", [lambda rotary: rotary.inv_freq.mul_(0.5), lambda rotary: setattr(rotary, "attention_scaling", 1.3)]
)
def test_a_retuned_rotary_module(change):
    tower = make_tower()
    change(next(module for name, module in tower.named_children() if "rotary" in name))
    assert_refused(tower, "inv_freq or attention_scaling is not what its config gives")


def test_replaced_modules():
    tower = make_tower()
    tower.blocks[1].attn = torch.nn.Identity()
    assert_refused(tower, "block 1 has no attention module")
    tower = make_tower()
    setattr(tower, next(name for name, _ in tower.named_children() if "rotary" in name), torch.nn.Identity())
    assert_refused(tower, "its rotary module is not transformers' own")


@pytest.mark.parametrize("attention_only", [False, True])
def test_dropout_in_training(attention_only):
    tower = vitops.patch(make_tower("glm4v", attention_dropout=0.1), attention_only=attention_only)
    run(tower.eval(), make_inputs(tower))
    with pytest.raises(NotImplementedError, match="attention_dropout"):
        run(tower.train(), make_inputs(tower))


@pytest.mark.parametrize("attention_only", [False, True])
def test_output_attentions(attention_only):
    tower = vitops.patch(make_tower(), attention_only=attention_only)
    with pytest.raises(NotImplementedError, match="output_attentions"):
        run(tower, make_inputs(tower), output_attentions=True)
