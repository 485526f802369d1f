"""Models that use the attention interface in ways of their own. Each must give what it gives by default."""

import copy

import pytest
import torch

import vitops
from tests.support.any_model import outputs_of, small_model
from tests.support.encoders import features, inputs_for, make_encoder, noise
from tests.support.towers import assert_near, make_inputs, make_tower, one_warning, run, stock_and_copy

transformers = pytest.importorskip("transformers")

IDS = torch.arange(2 * 20).view(2, 20) * 7 % 60 + 4
LEFT_PADDED = {"input_ids": IDS, "attention_mask": (torch.arange(20) >= torch.tensor([[0], [9]])).long()}
WAYS = ["by name", "attention only"]


def build(name, **changes):
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    return small_model(getattr(transformers, name), **changes)


def ours(stock, way):
    model = copy.deepcopy(stock)
    return (
        model.set_attn_implementation("vitops") or model
        if way == "by name"
        else vitops.patch(model, attention_only=True)
    )


def packed(*ends):
    offsets = torch.tensor([0, *ends], dtype=torch.int32)
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()}


@pytest.mark.parametrize("way", WAYS)
@torch.inference_mode()
def test_a_hook_that_writes_into_the_mask(way, our_calls):
    stock, outputs = build("BertModel"), []
    for model in (ours(stock, way), stock):
        mask = torch.ones(1, 1, 20, 20, dtype=torch.bool)
        model.encoder.layer[1].register_forward_pre_hook(lambda *_, mask=mask: mask[..., 7:].zero_().tolist() and None)
        outputs.append(model(IDS[:1], attention_mask=mask)[0])
    assert_near(*outputs)
    assert [call.lengths_k for call in our_calls] == [[20], [7]]


@pytest.mark.parametrize("states", [10, 4])
@torch.no_grad()
def test_the_offsets_of_the_text_do_not_cut_cross_attention(states):
    stock = build("BertModel", is_decoder=True, add_cross_attention=True)
    model, encoded = ours(stock, "by name"), noise(1, states, 32)
    expected = stock(IDS[:1, :4], encoder_hidden_states=encoded)[0]
    assert_near(model(IDS[:1, :4], encoder_hidden_states=encoded, **packed(4))[0], expected)
    assert_near(model(IDS[:1, :4], encoder_hidden_states=encoded, **packed(2, 4))[0][:, :2], expected[:, :2])


@torch.no_grad()
def test_offsets_that_end_before_the_last_token():
    stock = build("LlamaModel")
    with one_warning("cu_seq_lens_q is ignored"):
        assert_near(ours(stock, "by name")(IDS[:1], **packed(4, 10))[0], stock(IDS[:1])[0])


@torch.no_grad()
def test_an_edit_to_the_config_reaches_attention():
    stock = build("OlmoModel")
    model, before = ours(stock, "attention only"), stock(IDS)[0]
    stock.config.clip_qkv = model.config.clip_qkv = 0.5
    assert not torch.allclose(stock(IDS)[0], before, atol=0.01)
    copy.copy(model.layers[0].self_attn.config).clip_qkv = 0.1
    assert_near(model(IDS)[0], stock(IDS)[0])


@pytest.mark.filterwarnings("ignore:vitops.*(more than padding|goes by the name)")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("top_k", [4, 64])
@torch.no_grad()
def test_padded_rows_of_a_model_that_picks_top_k_keys(way, top_k):
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    stock = build("DeepseekV32Model", index_topk=top_k, index_head_dim=16, **sizes)
    assert_near(ours(stock, way)(**LEFT_PADDED)[0], stock(**LEFT_PADDED)[0], 1e-4)


@torch.no_grad()
def test_padded_rows_of_an_eager_model_under_autocast(our_calls):
    stock = build("LlamaModel", attn_implementation="eager")
    with torch.autocast("cpu"):
        assert_near(ours(stock, "attention only")(**LEFT_PADDED)[0], stock(**LEFT_PADDED)[0], 0.05)
    assert our_calls


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_weights_that_a_model_collects_by_hand(way):
    vision = {"hidden_size": 64, "num_hidden_layers": 2, "image_size": 32}
    stock = build("BridgeTowerModel", vision_config=vision)
    inputs = {"input_ids": IDS, "pixel_values": noise(2, 3, 32, 32), "output_attentions": True}
    with one_warning("its weights may be wanted"):
        assert_near(ours(stock, way)(**inputs).attentions, stock(**inputs).attentions)


@torch.no_grad()
def test_weights_that_a_users_hook_sees():
    stock, seen = build("LlamaModel", attn_implementation="eager"), []
    with one_warning("its weights may be wanted"):
        for model in (ours(stock, "attention only"), stock):
            model.layers[1].self_attn.register_forward_hook(lambda module, args, out: seen.append(out[1]))
            model(IDS)
    assert_near(*seen)


@pytest.mark.filterwarnings("ignore:vitops.*weights may be wanted")
@torch.no_grad()
def test_an_eager_function_with_another_name():
    tower = make_encoder("llama4", attn_implementation="eager")
    tower.model.layers[0].self_attn.register_forward_hook(lambda module, args, out: (out[0] + out[1].max(), out[1]))
    assert_near(*(features(each, inputs_for("llama4")) for each in (ours(tower, "attention only"), tower)))
    stock = build("TimesFmModel", attn_implementation="eager")
    inputs = noise(2, 128), torch.zeros(2, 128, dtype=torch.long), torch.zeros(2, 1, dtype=torch.long)
    assert_near(*(each(*inputs, output_attentions=True).attentions for each in (ours(stock, "attention only"), stock)))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("InklingTextModel", {"swa_head_dim": 16}, "position_bias"),
        ("DeepseekV4Model", {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "index_head_dim": 16}, "s_aux"),
    ],
)
@torch.no_grad()
def test_offsets_in_a_call_that_our_ops_cannot_express(name, changes, cause):
    stock = build(name, **changes)
    positions = torch.cat([torch.arange(150), torch.arange(110)])[None]
    inputs = {"input_ids": positions * 7 % 60 + 4, "position_ids": positions, "use_cache": False, **packed(150, 260)}
    with one_warning(cause):
        assert_near(ours(stock, "by name")(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize("name", ["GitModel", "SamVisionModel", "Data2VecVisionModel"])
@torch.no_grad()
def test_a_model_that_picks_its_attention_from_a_table(name):
    models = [build(name, attn_implementation=each) for each in ("vitops", None)]
    inputs = LEFT_PADDED if name == "GitModel" else {"pixel_values": noise(1, 3, 64, 64)}
    assert_near(*(outputs_of(each, inputs) for each in models))


def test_a_checkpoint_recomputes_each_pass_as_it_ran(our_calls):
    stock, gradients = make_encoder("clip", attn_implementation="eager").train(), []
    stock.gradient_checkpointing_enable({"use_reentrant": False})
    with one_warning("its weights may be wanted"):
        for model in (ours(stock, "attention only"), stock):
            passes = [model(**inputs_for("clip"), output_attentions=each) for each in (False, True, False)]
            sum(x.sin().sum() for x in (*passes[1].attentions, *(each[0] for each in passes))).backward()
            gradients.append(torch.cat([each.grad.flatten() for each in model.encoder.parameters()]))
    assert_near(*gradients)
    assert our_calls


@torch.no_grad()
def test_the_offsets_of_a_decoder_do_not_cut_its_encoder():
    sizes = {
        f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    transformers = pytest.importorskip("transformers")
    stock = transformers.BartModel(transformers.BartConfig(vocab_size=64, d_model=32, init_std=0.3, **sizes)).eval()
    (model := copy.deepcopy(stock)).set_attn_implementation("vitops")
    ids, offsets = torch.arange(3, 15)[None], torch.tensor([0, 5, 12], dtype=torch.int32)
    inputs = {"input_ids": ids, "decoder_input_ids": ids, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    assert_near(*(each(**inputs).encoder_last_hidden_state for each in (model, stock)))


@pytest.mark.parametrize("is_loaded_so", [True, False])
@torch.no_grad()
@torch._dynamo.config.patch(capture_scalar_outputs=True)  # From torch 2.10, fullgraph implies it.
def test_a_tower_by_name_takes_its_packed_branch(is_loaded_so, our_calls):
    stock, tower = stock_and_copy()
    if is_loaded_so:
        tower = make_tower(attn_implementation="vitops")
    else:
        tower.set_attn_implementation("vitops")
    for block in tower.blocks:
        block.compile(fullgraph=True, backend="eager", dynamic=True)
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))
    assert len(our_calls) == 2
    tower.set_attn_implementation("sdpa")
    assert all(each.attn.config is tower.config for each in tower.blocks)
