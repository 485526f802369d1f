import copy

import pytest
import torch

import vitops
from tests.support.fresh import output_of
from tests.support.towers import assert_near, make_inputs, make_tower, run, stock_and_copy
from vitops.integrations.transformers import miniature


def test_a_tower_with_three_inputs():
    transformers = pytest.importorskip("transformers")
    config = miniature.tiny_config(transformers.VideoLlama3VisionConfig(patch_size=4))
    stock = miniature.tiny_tower(transformers.VideoLlama3VisionModel, config)
    inputs = (
        torch.linspace(0, 999, 56 * 48).cos().view(56, 48),
        torch.tensor([[1, 4, 6], [2, 4, 4]]),
        torch.tensor([1, 2]),
    )
    patched = vitops.patch(copy.deepcopy(stock), attention_only=True)
    assert vitops.explain(patched, *inputs).backend
    assert_near(patched(*inputs), stock(*inputs))
    assert_near(vitops.unpatch(patched)(*inputs), stock(*inputs), tolerance=0)
    assert all(module.config is patched.config for module in patched.modules() if hasattr(module, "config"))


@pytest.mark.parametrize("name", ["exaone4_5", "paddleocr_vl"])
def test_known_families_and_then_a_full_patch(name):
    stock, tower = stock_and_copy(name)
    inputs = make_inputs(stock)
    assert_near(run(vitops.patch(tower, attention_only=True), inputs), run(stock, inputs))
    assert_near(run(vitops.patch(tower), inputs), run(stock, inputs))


def test_a_pickle_loads_in_a_new_process(tmp_path):
    tower = vitops.patch(make_tower(), attention_only=True)
    torch.save((tower, make_inputs(tower)), tmp_path / "tower.pt")
    script = "import sys, torch; tower, inputs = torch.load(sys.argv[1], weights_only=False); tower(*inputs)"
    output_of(script, tmp_path / "tower.pt")


def test_a_model_with_no_packed_attention():
    pytest.importorskip("transformers")
    with pytest.raises(ValueError, match="no module of Linear uses transformers' attention"):
        vitops.patch(torch.nn.Linear(2, 2), attention_only=True)
