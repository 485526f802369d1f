"""What cannot be patched rightly is refused by name, before anything changes."""

import sys

import pytest
import torch

import vitops
from tests.support.towers import make_tower
from vitops.integrations.transformers import miniature

ATTENTION_ONLY = r"vitops\.patch\(model, attention_only=True\)"


def assert_refused(model, cause, advice=ATTENTION_ONLY):
    for verb in (vitops.patch, vitops.compile):
        with pytest.raises(ValueError, match=f"^.*{cause}.*\n{advice}.*$"):
            verb(model)
    assert not any("_replicate_for_data_parallel" in vars(module) for module in model.modules())


def test_unknown_family():
    assert_refused(torch.nn.Linear(2, 2), "Linear is not, and does not hold, a vision tower", "docs/models.md lists")
    for verb in (vitops.patch, vitops.unpatch, vitops.compile, vitops.export, vitops.describe):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
            verb("Qwen/Qwen2.5-VL-3B-Instruct")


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


def test_the_advice_works():
    transformers = pytest.importorskip("transformers")
    model = miniature.tiny_tower(transformers.ViTModel, miniature.tiny_config(transformers.ViTConfig()))
    assert_refused(model, "does not hold", ATTENTION_ONLY)
    vitops.patch(model, attention_only=True)


def test_a_tower_of_tiles_that_differs(monkeypatch):
    tower = make_tower("idefics3")
    monkeypatch.setattr("vitops.integrations.transformers.parts.masked.real_tokens", lambda mask: mask[:, 0, 0] | True)
    assert_refused(tower, "gives other outputs")
