"""Towers whose padding the model never reads, and others that are fed in a way of their own."""

import copy
import cProfile

import pytest
import torch

import vitops
from tests.support.towers import assert_near, make_inputs, make_tower, one_warning, run, stock_and_copy
from vitops.integrations.transformers import miniature

HALF_PADDING = [(1, 4, 4), (1, 1, 1), (1, 2, 2)]


def test_gemma_4s_blocks_do_no_work_on_padding(our_calls):
    stock, tower = stock_and_copy("gemma4")
    inputs = make_inputs(stock, HALF_PADDING)
    assert_near(run(vitops.patch(tower), inputs), run(stock, inputs))
    assert len(our_calls[-1].q) == 21 * 9


@pytest.mark.parametrize("verb", [vitops.patch, lambda tower: vitops.compile(tower, backend="eager")])
def test_siglip2_gives_stocks_rows_for_its_padding_too(verb):
    stock, tower = stock_and_copy("siglip2")
    inputs = make_inputs(stock, HALF_PADDING)
    assert_near(*(each(*inputs).last_hidden_state for each in (verb(tower), stock)))


@pytest.mark.parametrize("name", ["siglip2", "gemma4", "pixtral", "radio"])
def test_images_stay_apart_when_attention_runs_as_stock(name):
    dropout = "attention_probs_dropout_prob" if name == "radio" else "attention_dropout"
    stock, tower = stock_and_copy(name, **{dropout: 1e-12})
    inputs = make_inputs(stock, HALF_PADDING)
    with one_warning("dropout"):
        assert_near(run(vitops.patch(tower).train(), inputs), run(stock.train(), inputs))


def test_pixtral_builds_no_dense_mask():
    stock, tower = stock_and_copy("pixtral")
    inputs, built = make_inputs(stock), []
    for each in (stock, vitops.patch(tower)):
        with cProfile.Profile() as profile:
            built.append(run(each, inputs))
        built.append(any("generate_block_attention_mask" in str(entry.code) for entry in profile.getstats()))
    assert_near(built[2], built[0])
    assert built[1::2] == [True, False]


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


def audio_encoder(name, kind):
    module = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    sizes = {"d_model": 48, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 40, "num_mel_bins": 8}
    kind = getattr(module, kind)
    return miniature.tiny_tower(kind, kind.config_class(**sizes, output_dim=32, downsample_hidden_size=4))


@pytest.mark.parametrize(
    "names", [("qwen2_5_omni", "Qwen2_5OmniAudioEncoder"), ("qwen3_omni_moe", "Qwen3OmniMoeAudioEncoder")]
)
@torch.no_grad()
def test_an_audio_encoder_needs_no_row(names, our_calls):
    stock = audio_encoder(*names)
    encoder = vitops.compile(copy.deepcopy(stock), backend="eager", fullgraph=True)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for lengths in ([900, 70], [288], [40, 1300, 133]):
        inputs = {"input_features": torch.randn(8, sum(lengths)), "feature_lens": torch.tensor(lengths)}
        assert_near(encoder(**inputs), stock(**inputs))
    assert len(our_calls) == 6
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs in (1, 2)


def test_an_omni_model_has_both_towers_patched_and_exports_its_vision_tower():
    audio = audio_encoder("qwen2_5_omni", "Qwen2_5OmniAudioEncoder")
    model = torch.nn.ModuleDict({"audio": audio, "visual": make_tower("qwen2_5_omni")})
    assert vitops.describe(vitops.patch(model)).count("blocks 0-1: attention patched") == 2
    assert vitops.export(model).graph_signature.user_inputs == ("pixels", "grid_thw")
