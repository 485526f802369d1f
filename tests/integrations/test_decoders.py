"""`patch` on decoders: every way to generate gives stock's results, and a step runs on our two kernels."""

import copy
import pickle
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import vitops
from vitops.kernels.cpu import library, products

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(not products.has_step_kernels(), reason="needs AVX2")

SIZES = {"vocab_size": 300, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
IDS = torch.randint(3, 300, (2, 24), generator=torch.Generator().manual_seed(0))
PADDED = {"input_ids": IDS, "attention_mask": (torch.arange(24) >= torch.tensor([[0], [9]])).long()}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True))


def mistral():
    return transformers.MistralForCausalLM(transformers.MistralConfig(**SIZES, sliding_window=11))


def bart():
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.BartConfig(vocab_size=300, d_model=256, encoder_ffn_dim=64, decoder_ffn_dim=256, **sizes)
    return transformers.BartForConditionalGeneration(config)


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=300, n_embd=256, n_layer=2, n_head=4, pad_token_id=0, eos_token_id=None)
    )


def pair(make=llama):
    torch.manual_seed(0)
    stock = make().eval()
    return stock, vitops.patch(copy.deepcopy(stock))


@pytest.fixture
def kernels(monkeypatch):
    counts, loaded = Counter(), library.load()
    for name in ("linear", "cached"):
        run = getattr(loaded, name)
        monkeypatch.setattr(loaded, name, lambda fields, name=name, run=run: counts.update([name]) or run(fields))
    return counts


def generated(model, **options):
    torch.manual_seed(0)
    out = model.generate(
        **options, max_new_tokens=8, min_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    return out.sequences, torch.cat(out.logits)


WAYS = {
    "greedy": {"input_ids": IDS[:1]},
    "padded": PADDED,
    "beams": PADDED | {"num_beams": 3},
    "sampling": PADDED | {"do_sample": True, "num_return_sequences": 2},
    "lookup": {"input_ids": IDS[:1].repeat(1, 2), "prompt_lookup_num_tokens": 3},
    "static": PADDED | {"cache_implementation": "static"},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [llama, mistral, bart, gpt2])
def test_each_way_to_generate(make, way, kernels):
    if (make, way) == (bart, "lookup") and transformers.__version__.startswith("5.17."):
        pytest.skip("stock raises")
    stock, model = pair(make)
    expected = generated(stock, **WAYS[way])
    assert not kernels
    torch.testing.assert_close(generated(model, **WAYS[way]), expected)
    assert kernels["linear"]
    assert kernels["cached"]


def test_with_an_assistant():
    stock, model = pair()
    found, expected = (
        generated(each, input_ids=IDS[:1], assistant_model=copy.deepcopy(each)) for each in (model, stock)
    )
    torch.testing.assert_close(found, expected)


def step(model):
    with torch.no_grad():
        past = model(IDS[:1]).past_key_values
    return lambda: model(IDS[:1, :1], past_key_values=copy.deepcopy(past)).logits


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@torch.no_grad()
def test_a_step_is_all_on_our_kernels_and_as_near_float64_as_stock(dtype, kernels):
    stock, model = (each.to(dtype) for each in pair())
    ours, theirs, right = step(model), step(stock)(), step(stock.double())()
    kernels.clear()
    assert (ours() - right).norm() < 1.5 * (theirs - right).norm()
    assert kernels == {"cached": 2, "linear": 2 * 5 + 1}  # k and v are too thin to gain.


@pytest.mark.parametrize("how", ["attention_only", "name", "compile", "backend", "int8", "pickle"])
@torch.no_grad()
def test_every_other_way_in(how, kernels):
    stock, model = pair()
    model = pickle.loads(pickle.dumps(model)) if how == "pickle" else vitops.unpatch(model)
    vitops.register_attention()
    change = {
        "attention_only": lambda: vitops.patch(model, attention_only=True),
        "name": lambda: model.set_attn_implementation("vitops"),
        "compile": lambda: vitops.compile(model, fullgraph=True),
        "int8": lambda: vitops.quantize(vitops.patch(model), decoders=True),
    }
    change.get(how, int)()
    run = step(model)
    if how == "backend":
        model.compile(backend="vitops")
    kernels.clear()
    tolerance = 0.05 if how == "int8" else 1e-5
    torch.testing.assert_close(run(), step(stock)(), rtol=0, atol=tolerance)
    assert kernels["cached"] == 2
    assert kernels["linear"] or how in ("attention_only", "name")


def test_training_gives_stocks_gradients():
    stock, model = (each.train() for each in pair())
    for ids in (IDS.repeat(1, 8), IDS[:1, :3]):
        found, expected = (torch.autograd.grad(x(ids, labels=ids).loss, list(x.parameters())) for x in (model, stock))
        torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_watchers_and_exports_see_stocks_calls(kernels, monkeypatch):
    stock, model = pair()
    counts, runs = [], [step(each) for each in (model, stock)]
    kernels.clear()
    for run in runs:
        with FlopCounterMode(display=False) as counter:
            run()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]
    assert "vitops" not in torch.export.export(model, (IDS,), {"use_cache": False}).graph_module.code
    monkeypatch.setattr(F, "linear", lambda *args, linear=F.linear: linear(*args).tanh())
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *_, **__: q)
    assert torch.equal(runs[0](), runs[1]())
    assert not kernels


@torch.no_grad()
def test_a_forward_that_is_replaced_later_sees_the_models_own_name(monkeypatch):
    _, model = pair()
    kind, names = type(model.model.layers[0].self_attn), []

    def forward(self, *args, stock=kind.forward, **kwargs):
        names.append(self.config._attn_implementation)
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", forward)
    model(IDS)
    assert names == ["sdpa"] * 2


@torch.no_grad()
def test_a_lazily_negated_input():
    stock, model = pair()
    x = torch._neg_view(torch.ones(1, 256))
    torch.testing.assert_close(model.lm_head(x), stock.lm_head(x))


def test_off_a_cpu_a_decoder_is_left_as_it_is(monkeypatch):
    stock, model = pair()
    assert "a decoder of LlamaDecoderLayer\n  linear layers: 10 take" in vitops.describe(model)
    monkeypatch.setattr(nn.Parameter, "is_cpu", False, raising=False)
    for each in (model.to("cpu"), vitops.patch(stock)):
        assert b"vitops" not in pickle.dumps(each.model)
        assert "left as it is off a CPU" in vitops.describe(each)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(256, 768)

    def forward(self, x, cache):
        q, *new = self.qkv(x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        cache[:] = [torch.cat(each, 2) for each in zip(cache, new, strict=True)] if cache else new
        return F.scaled_dot_product_attention(q, *cache, is_causal=x.shape[1] > 1).transpose(1, 2).flatten(2)


@torch.no_grad()
def test_a_hand_written_decoder_with_a_long_cache(kernels):
    outs, x = [], torch.randn(1, 2101, 256, generator=torch.Generator().manual_seed(0))
    for (block,) in pair(lambda: nn.ModuleList([Block()])):
        block(x[:, :2040], cache := [])
        for place in range(2040, 2100):  # The cache grows long only now.
            block(x[:, place : place + 1], cache)
        kernels.clear()
        outs.append(block(x[:, -1:], cache))
    torch.testing.assert_close(*outs)
    assert kernels == {"cached": 1, "linear": 1}
