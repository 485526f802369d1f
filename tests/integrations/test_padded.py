"""Towers whose padding the model never reads, and others that are fed in a way of their own."""

import copy

import pytest
import torch

import vitops
from tests.support.towers import assert_near, make_inputs, make_tower, one_warning, run, stock_and_copy
from vitops.integrations.transformers import miniature

HALF_PADDING = [(1, 4, 4), (1, 1, 1), (1, 2, 2)]


@pytest.mark.parametrize("name", ["siglip2", "gemma4"])
def test_the_blocks_do_no_work_on_padding(name):
    stock, tower = stock_and_copy(name)
    inputs, rows = make_inputs(stock, HALF_PADDING), []

    class Rows(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[1].shape[0] == 40:  # the first layer of an MLP
                rows.append(args[0].shape[:-1].numel())
            return function(*args, **kwargs or {})

    vitops.patch(tower)
    with Rows():
        outputs = run(tower, inputs)
    assert rows[0] == 21 * (9 if name == "gemma4" else 1)
    assert_near(outputs, run(stock, inputs))


def test_recorded_hidden_states_keep_the_padding():
    stock, tower = stock_and_copy("siglip2")
    inputs = make_inputs(stock, HALF_PADDING)
    assert_near(*(each(*inputs, output_hidden_states=True) for each in (vitops.patch(tower), stock)))


@pytest.mark.parametrize("name", ["siglip2", "gemma4", "pixtral", "radio"])
def test_images_stay_apart_when_attention_runs_as_stock(name):
    dropout = "attention_probs_dropout_prob" if name == "radio" else "attention_dropout"
    stock, tower = stock_and_copy(name, **{dropout: 1e-12})
    inputs = make_inputs(stock, HALF_PADDING)
    with one_warning("dropout"):
        assert_near(run(vitops.patch(tower).train(), inputs), run(stock.train(), inputs))


def test_pixtral_builds_no_dense_mask(monkeypatch):
    stock, tower = stock_and_copy("pixtral")
    inputs = make_inputs(stock)
    expected = run(stock, inputs)
    vitops.patch(tower)
    monkeypatch.delattr("transformers.models.pixtral.modeling_pixtral.generate_block_attention_mask")
    assert_near(run(tower, inputs), expected)


@torch.no_grad()
def test_radio_on_whole_images_and_on_one_packed_image():
    stock, tower = stock_and_copy("radio")
    vitops.compile(tower, backend="eager")
    for inputs in ((torch.randn(3, 3, 8, 12),), (torch.randn(1, 3, 16, 4),), make_inputs(stock, [(1, 2, 3)])):
        assert_near(tower(*inputs), stock(*inputs))


@torch.no_grad()
def test_lfm2_vl():
    transformers, tower = pytest.importorskip("transformers"), make_tower("siglip2", vision_use_head=False)
    text = {
        "vocab_size": 16,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    stock = transformers.Lfm2VlModel(
        transformers.Lfm2VlConfig(vision_config=tower.config, text_config=text, projector_hidden_size=8)
    ).eval()
    miniature.randomise(stock)
    pixels, mask, shapes = make_inputs(tower, [(1, 4, 6), (1, 2, 2)])
    models = vitops.compile(copy.deepcopy(stock), backend="eager"), stock
    assert_near(*(each.get_image_features(pixels, shapes, mask).pooler_output for each in models))


def test_an_omni_model_has_both_towers_patched_and_exports_its_vision_tower():
    model = torch.nn.ModuleDict({"audio": make_tower("qwen2_5_omni-audio"), "visual": make_tower("qwen2_5_omni")})
    assert vitops.describe(vitops.patch(model)).count("blocks 0-1: attention patched") == 2
    assert vitops.export(model).graph_signature.user_inputs == ("pixels", "grid_thw")


def test_an_audio_encoder_that_differs_does_not_cost_the_vision_tower(monkeypatch):
    model = torch.nn.ModuleDict({"audio": make_tower("qwen2_5_omni-audio"), "visual": make_tower("qwen2_5_omni")})
    monkeypatch.delattr("transformers.models.qwen2_5_omni.modeling_qwen2_5_omni.get_pool_indices")
    with one_warning("a tower gets our attention alone"):
        assert vitops.describe(vitops.patch(model)).count("attention patched") == 1
