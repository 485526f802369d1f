"""`quantize` changes no decoder unless it is asked to."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vitops
from tests.int8.test_quantize import int8_names
from tests.support.any_model import model_and_inputs, outputs_of
from vitops.cli.bench.race import relative_error

transformers = pytest.importorskip("transformers")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x, mask=None):
        return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), mask)


class ByKeyword(Block):
    def forward(self, x):
        return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=x.shape[-2] > 1)


class ByPosition(Block):
    def forward(self, x):
        return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), None, 0.0, True)


class ByBuffer(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(8, 8).tril())


class SaysNo(Block):
    def forward(self, x):
        return F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=False)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])


class MasksItsBlocks(Model):
    def forward(self, x):
        return self.layers[0](x, torch.ones(8, 8).triu(1) == 0)


class VisionLanguageModel(Model):
    def generate(self):
        pass


class WithAHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.lm_head = Model(), nn.Linear(32, 99)


def sam():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_dim": 32}
    return transformers.SamModel(transformers.SamConfig(vision_config=sizes)).mask_decoder


def xlnet():
    return transformers.XLNetModel(transformers.XLNetConfig(vocab_size=9, d_model=32, n_layer=2, n_head=2, d_inner=32))


@pytest.mark.parametrize(
    "make", [ByKeyword, ByPosition, ByBuffer, MasksItsBlocks, VisionLanguageModel, WithAHead, sam, xlnet]
)
def test_in_doubt_a_stack_is_a_decoder(make):
    part = nn.Sequential(make(), make()) if isinstance(make, type) and issubclass(make, Block) else make()
    model = vitops.quantize(nn.ModuleDict({"a": part, "b": nn.Sequential(SaysNo(), SaysNo())}))
    assert int8_names(model) == ["b.0.qkv", "b.1.qkv"]
    assert int8_names(vitops.quantize(model, decoders=True).a)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
@torch.no_grad()
def test_with_the_keyword_decoders_and_their_heads_are_int8(name):
    stock, inputs = model_and_inputs(getattr(transformers, name))
    stock.lm_head.weight = stock.get_input_embeddings().weight
    model = vitops.quantize(copy.deepcopy(stock), decoders=True)
    assert len(int8_names(model)) == sum(type(each) is nn.Linear for each in stock.modules())
    assert torch.equal(model.get_input_embeddings().weight, stock.lm_head.weight)
    assert 1e-3 < relative_error(outputs_of(model, inputs)[0], outputs_of(stock, inputs)[0]) < 0.2
    measured = vitops.describe(vitops.quantize(stock, decoders=True, samples=[inputs]))
    assert "lm_head: an output head" in measured
    assert "not measured" not in measured
