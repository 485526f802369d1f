"""A tower that is not as its row expects, or has no row, is served as any other stack."""

import copy
import sys

import pytest
import torch

import vitops
from tests.support.towers import (
    GRIDS,
    assert_near,
    gradients,
    make_inputs,
    make_tower,
    one_warning,
    run,
    stock_and_copy,
)
from vitops.integrations.transformers import families

DIFFERS = "runs its own rotary, and does not export, because Qwen2_5_VisionTransformerPretrainedModel in"


def test_what_is_no_module():
    for verb in (vitops.patch, vitops.unpatch, vitops.compile, vitops.export, vitops.describe):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
            verb("Qwen/Qwen2.5-VL-3B-Instruct")


def compiled(model):
    return vitops.compile(model, backend="eager", fullgraph=True)


@pytest.mark.parametrize("verb", [vitops.patch, compiled])
def test_a_transformers_whose_tower_differs(monkeypatch, verb, our_calls):
    good, (stock, tower) = make_tower("qwen2_vl"), stock_and_copy()
    source, inputs = sys.modules[type(tower).__module__], make_inputs(stock)
    with monkeypatch.context() as changed:
        changed.setattr(source, "rotate_half", pytest.importorskip("transformers.models.glm.modeling_glm").rotate_half)
        with one_warning(DIFFERS):
            model = verb(verb(torch.nn.ModuleList([good, tower])))
        our_calls.clear()
        assert_near(gradients(tower, inputs), gradients(stock, inputs))
        assert len(our_calls) == 2
        assert vitops.describe(model).count("attention patched") == 2
        assert DIFFERS in vitops.describe(model)
        with pytest.raises(ValueError, match=r"cannot export this tower, because .* is not what vitops expects"):
            vitops.export(tower)
    assert vitops.describe(verb(model)).count("of the family") == 2
    assert_near(gradients(tower, inputs), gradients(stock, inputs))


def test_a_tower_of_tiles_that_differs(monkeypatch):
    stock, tower = stock_and_copy("idefics3")
    monkeypatch.setattr("vitops.integrations.transformers.marks.real_keys", lambda mask: mask[:, 0, 0] | True)
    with one_warning("gives other outputs"):
        vitops.patch(tower)
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))


@pytest.mark.parametrize("verb", [vitops.patch, compiled])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_packed_tower_with_no_row(monkeypatch, verb, implementation, our_calls):
    stock = make_tower(attn_implementation=implementation)
    packs, counts = [make_inputs(stock, grid) for grid in GRIDS[:6]], torch._dynamo.utils.counters["stats"]
    monkeypatch.setattr(families, "_BY_CLASS", {})
    tower, before = verb(copy.deepcopy(stock)), counts["unique_graphs"]
    for inputs in packs:
        assert_near(tower(*inputs), stock(*inputs))
    assert len(our_calls) == 12
    assert counts["unique_graphs"] - before in ((1, 2) if verb is compiled else (0,))
    with pytest.raises(ValueError, match=r"a family that vitops exports: torch\.export\.export and torch\.onnx"):
        vitops.export(tower)
    assert all(each.config is tower.config for each in vitops.unpatch(tower).modules() if hasattr(each, "config"))
