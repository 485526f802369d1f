"""Tiny models with random weights, by name and by `attention_only`, against their default."""

import copy

import pytest
import torch

import vitops
from tests.support.models import generate, make_model, make_prompt
from tests.support.towers import assert_near, make_inputs, one_warning, run, stock_and_copy
from vitops.integrations.transformers import miniature

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
SEQUENCE_TO_SEQUENCE = {"vocab_size": 64, "d_model": 32, "decoder_start_token_id": 1}
MODELS = {
    "bert": SIZES,
    "modernbert": SIZES | {"local_attention": 6, "pad_token_id": 0},
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 5},
    "bart": SEQUENCE_TO_SEQUENCE
    | {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}
IDS = torch.arange(3 * 20).view(3, 20) * 7 % 60 + 2
PADDINGS = {
    "none": torch.ones(3, 20, dtype=torch.long),
    "right": (torch.arange(20) < torch.tensor([[20], [11], [1]])).long(),
    "left": (torch.arange(20) >= torch.tensor([[0], [9], [19]])).long(),
}
WAYS = {
    "by name": lambda model: model.set_attn_implementation("vitops") or model,
    "attention only": lambda model: vitops.patch(model, attention_only=True),
}


def build(name, head="AutoModel", **options):
    import transformers

    implementation = {key: options.pop(key) for key in list(options) if key == "attn_implementation"}
    config = transformers.AutoConfig.for_model(name, **(MODELS.get(name, {}) | options))
    model = getattr(transformers, head).from_config(config, **implementation).eval()
    miniature.randomise(model)
    return model


def states_and_gradients(model, **inputs):
    states = model(**inputs).last_hidden_state
    gradients = torch.autograd.grad(states.sin().sum(), list(model.parameters()), allow_unused=True)
    return states, torch.cat([each.flatten() for each in gradients if each is not None])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", MODELS)
def test_every_token_gets_stocks_values(name, padding, way, our_calls):
    stock, inputs = build(name), {"input_ids": IDS, "attention_mask": PADDINGS[padding]}
    if name == "bart":
        inputs["decoder_input_ids"] = IDS[:, :13]
    assert_near(states_and_gradients(WAYS[way](copy.deepcopy(stock)), **inputs), states_and_gradients(stock, **inputs))
    assert len(our_calls) == (3 if name == "bart" else 2)


@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_attention_only_over_eager(name, padding, our_calls):
    stock = build(name, attn_implementation="eager")
    assert_near(*(each(IDS, PADDINGS[padding])[0] for each in (WAYS["attention only"](copy.deepcopy(stock)), stock)))
    assert len(our_calls) == 2


@pytest.mark.parametrize("name", ["bert", "llama", "mistral"])
@torch.no_grad()
def test_packed_offsets(name, our_calls):
    stock, offsets = build(name), torch.tensor([0, 12, 20], dtype=torch.int32)
    expected = torch.cat([stock(part)[0] for part in IDS[:1].split([12, 8], dim=1)], dim=1)
    positions = torch.cat([torch.arange(12), torch.arange(8)])[None]
    found = WAYS["by name"](stock)(IDS[:1], position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert_near(found[0], expected)
    assert [call.lengths for call in our_calls] == [[12, 8]] * 2


def test_attention_only_ignores_the_offsets_that_stock_ignores():
    stock, offsets = build("bert"), torch.tensor([0, 12, 20], dtype=torch.int32)
    models = WAYS["attention only"](copy.deepcopy(stock)), stock
    assert_near(*(each(IDS[:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0] for each in models))


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_generate(name, padding, cache, our_calls):
    stock = build(name, "AutoModelForCausalLM")
    options = {
        "attention_mask": PADDINGS[padding],
        "max_new_tokens": 6,
        "do_sample": False,
        "cache_implementation": cache,
    }
    assert torch.equal(WAYS["by name"](copy.deepcopy(stock)).generate(IDS, **options), stock.generate(IDS, **options))
    assert our_calls


def test_a_decoding_step_and_a_small_call_go_to_sdpa(our_calls, monkeypatch):
    monkeypatch.setattr("vitops.integrations.attention.choice.is_steered", lambda: False)
    monkeypatch.setattr("vitops.integrations.attention.choice._leads_sdpa", lambda dtype: True)
    model = build("llama", "AutoModelForCausalLM", attn_implementation="vitops")
    model(IDS)
    model.generate(IDS[:1].repeat(1, 60), max_new_tokens=3, do_sample=False)
    assert [call.lengths for call in our_calls] == [[1200]] * 2


def test_a_vision_language_model_saved_and_loaded(tmp_path, our_calls):
    stock, prompt = make_model(), make_prompt()
    WAYS["by name"](copy.deepcopy(stock)).save_pretrained(tmp_path)
    assert "vitops" not in (tmp_path / "config.json").read_text()
    model = type(stock).from_pretrained(tmp_path, attn_implementation="vitops")
    assert generate(model, prompt) == generate(stock, prompt)
    assert our_calls
    assert generate(vitops.patch(model), prompt) == generate(stock, prompt)


@pytest.mark.parametrize("way", WAYS)
def test_pixtral(way, our_calls):
    stock, tower = stock_and_copy("pixtral")
    assert_near(run(WAYS[way](tower), make_inputs(stock)), run(stock, make_inputs(stock)))
    assert [call.lengths for call in our_calls] == [[9, 12, 12]] * 2


@pytest.mark.parametrize("way", ["by name", pytest.param("attention only", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [pytest.param("bert", marks=pytest.mark.slow), "llama"])
@torch.no_grad()
def test_one_graph(name, way, our_calls):
    torch._dynamo.reset()
    stock = build(name)
    compiled = torch.compile(WAYS[way](copy.deepcopy(stock)), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(compiled(IDS, PADDINGS["right"])[0], stock(IDS, PADDINGS["right"])[0])
    assert [call.lengths_k for call in our_calls] == [[20, 11, 1]] * 2
    assert_near(compiled(IDS[:2, :17])[0], stock(IDS[:2, :17])[0])


@pytest.mark.parametrize(
    ("name", "options", "reference", "cause"),
    [
        ("gpt_oss", DECODER | {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1}, "eager", "s_aux"),
        ("bert", {"attention_probs_dropout_prob": 0.5}, "sdpa", "attention dropout"),
    ],
)
@pytest.mark.parametrize("padding", ["none", "right"])
def test_what_our_ops_cannot_express(name, options, reference, cause, padding, our_calls):
    outputs = []
    with one_warning(cause):
        for implementation in ("vitops", reference):
            model = build(name, attn_implementation=implementation, **options).train()
            torch.manual_seed(0)
            outputs.append(model(IDS, attention_mask=PADDINGS[padding])[0])
    assert_near(*outputs)
    assert not our_calls


def test_a_model_that_adds_its_mask_by_itself():
    models = (build("bloom", attn_implementation=name, vocab_size=64) for name in ("vitops", "eager"))
    assert_near(*(each(IDS, attention_mask=PADDINGS["right"])[0] for each in models), tolerance=0)


def test_gemma4_stays_causal_when_it_drops_queries():
    options = DECODER | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "head_dim": 8,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 64,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    stock = build("gemma4_text", "AutoModelForCausalLM", **options)
    with torch.no_grad():
        assert_near(
            WAYS["by name"](copy.deepcopy(stock))(IDS, logits_to_keep=4).logits, stock(IDS).logits[:, -4:], 1e-4
        )


def packed(*lengths, rows=1):
    offsets = torch.tensor([0, *lengths], dtype=torch.int32).cumsum(0)
    positions = torch.cat([torch.arange(length) for length in lengths]).view(rows, -1)
    return {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": False}


@pytest.mark.parametrize("lengths", [(12, 8), (9, 8)])  # the second add up to the tower's 17 tokens too
def test_the_offsets_of_the_text_do_not_cut_the_image(lengths):
    vision = SIZES | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
    del vision["vocab_size"]
    stock = build("llava", vision_config=vision, text_config=DECODER | {"model_type": "llama"}, image_token_index=63)
    ids = IDS[:1, : sum(lengths)].index_fill(1, torch.arange(16), 63)
    inputs = {"pixel_values": torch.randn(1, 3, 32, 32), **packed(*lengths)}
    assert_near(*(each(ids, **inputs)[0] for each in (WAYS["by name"](copy.deepcopy(stock)), stock)))


@torch.no_grad()
def test_packed_offsets_and_a_mask_in_one_graph():
    torch._dynamo.reset()
    stock = build("llama")
    compiled = torch.compile(WAYS["by name"](copy.deepcopy(stock)), fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="a mask cannot be read"):
        assert_near(compiled(IDS[:1], **packed(12, 8))[0], stock(IDS[:1], **packed(12, 8))[0])


@pytest.mark.parametrize("use_cache", [False, True])  # with a cache, the model builds no mask of the segments
def test_packed_rows_with_dropout(use_cache):
    stock, inputs = build("llama", attention_dropout=1e-12).train(), packed(12, 8, 20, rows=2)
    with one_warning("attention dropout"):
        found = WAYS["by name"](copy.deepcopy(stock))(IDS[:2], **inputs | {"use_cache": use_cache})
    assert_near(found[0], stock(IDS[:2], **inputs)[0])


def test_attention_weights_that_the_config_asks_for():
    stock = build("llama", attn_implementation="eager")
    stock.config.output_attentions = True
    with one_warning("weights may be wanted"):
        found = WAYS["attention only"](copy.deepcopy(stock))(IDS).attentions
    assert len(found) == 2
    assert_near(found, stock(IDS).attentions)


def test_a_model_without_sdpa_beside_models_with_it():
    stock = build("gemma4_audio", hidden_size=32, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=32)
    inputs = torch.randn(2, 40, 128), torch.arange(40) < torch.tensor([[40], [25]])
    assert_near(*(each(*inputs)[0] for each in (WAYS["by name"](copy.deepcopy(stock)), stock)))


def test_a_subclass_of_a_config_without_sdpa():
    import transformers

    class Config(transformers.SplinterConfig):
        pass

    stock = transformers.SplinterModel(Config(**SIZES)).eval()
    miniature.randomise(stock)
    assert_near(*(each(IDS)[0] for each in (WAYS["by name"](copy.deepcopy(stock)), stock)))
