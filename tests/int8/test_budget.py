"""`vitops.quantize` with samples and `max_error`."""

import copy
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vitops
from tests.support.models import make_model, make_prompt
from vitops.cli.bench.race import relative_error
from vitops.integrations.int8.layer import Int8Linear


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1))
        return x + self.down(F.dropout(self.up(x).relu(), 0.5, self.training))


class Encoder(nn.Module):
    """One layer is frail: two of its inputs are huge, and cancel."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.norm = nn.Sequential(*[Block() for _ in range(4)]), nn.LayerNorm(32)
        self.blocks[2].up.bias.data[:2] = 100
        self.blocks[2].down.weight.data[:, 0] = -self.blocks[2].down.weight.data[:, 1]

    def forward(self, x):
        return self.norm(self.blocks(x))


def samples(dtype=torch.float32):
    return [{"x": x} for x in torch.randn(2, 2, 30, 32, generator=torch.Generator().manual_seed(1)).to(dtype)]


def reported_error(model):
    return float(re.search(r"int8 error: ([\d.]+)%", vitops.describe(model))[1]) / 100


@torch.no_grad()
def true_error(model, stock, dtype=torch.float32):
    return max(
        relative_error(model.float().eval()(each["x"].float()), stock.eval()(each["x"].float()))
        for each in samples(dtype)
    )


def count_int8(model):
    return sum(isinstance(each, Int8Linear) for each in model.modules())


def test_samples_alone_measure():
    model = vitops.quantize(Encoder(), samples=iter(samples()))
    assert count_int8(model) == 12
    assert reported_error(model) == pytest.approx(true_error(model, Encoder()), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_costly_layer_stays_in_float(dtype, capsys):
    stock = Encoder().to(dtype).float()
    assert true_error(vitops.quantize(copy.deepcopy(stock)), stock) > 0.05
    model, given = copy.deepcopy(stock).train().to(dtype), samples(dtype)
    state = torch.get_rng_state()
    vitops.quantize(model, samples=given, max_error=0.02)
    assert model.training
    assert model.norm.weight.dtype == dtype
    assert torch.equal(torch.get_rng_state(), state)
    assert "ranking the layers" in capsys.readouterr().err
    assert "in float, because of max_error=0.02: 2.down\n" in vitops.describe(model)
    assert reported_error(model) == pytest.approx(true_error(model, stock, dtype), abs=2e-4)
    assert reported_error(model) <= 0.02


def test_a_tighter_budget_keeps_more():
    model = vitops.quantize(Encoder(), samples=samples(), max_error=0.002)
    assert 0 < count_int8(model) < 11
    assert true_error(model, Encoder()) <= 0.002
    with pytest.warns(UserWarning, match="no layer is int8"):
        assert not count_int8(vitops.quantize(Encoder(), samples=samples(), max_error=1e-7))


@torch.no_grad()
def test_a_whole_model_is_judged_by_its_tower():
    pytest.importorskip("transformers")
    stock, prompt = make_model(), make_prompt()
    model = vitops.quantize(vitops.compile(copy.deepcopy(stock)), samples=[prompt], max_error=0.015)
    assert 0 < count_int8(model) < 10
    ours, theirs = (
        each.model.visual(prompt["pixel_values"], prompt["image_grid_thw"]) for each in (vitops.unpatch(model), stock)
    )
    assert reported_error(model) == pytest.approx(max(map(relative_error, ours.values(), theirs.values())), abs=1e-4)
    with pytest.raises(ValueError, match="no sample reaches an encoder"):
        vitops.quantize(stock, samples=[{"input_ids": prompt["input_ids"][:, :1] * 0}])


def test_a_copy_that_cannot_be_made_or_calls_the_original_is_refused():
    model = Encoder()
    model.forward = torch.no_grad()(model.forward)
    with pytest.raises(ValueError, match="make no difference to a copy"):
        vitops.quantize(model, samples=samples(), max_error=0.02)
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match="measured on a copy of Encoder, which failed"):
        vitops.quantize(model, samples=samples())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_error": 0.04}, ValueError, "max_error needs samples"),
        ({"samples": samples(), "max_error": 4}, ValueError, "a fraction between 0 and 1"),
        ({"samples": samples(), "max_error": "0.04"}, ValueError, "a fraction between 0 and 1"),
        ({"samples": []}, ValueError, "samples is empty"),
        ({"samples": samples()[0]}, TypeError, "a list of dicts"),
        ({"samples": [torch.ones(3)]}, TypeError, "a list of dicts"),
        ({"samples": [*samples(torch.bfloat16), {"pixels": 1}]}, TypeError, "unexpected keyword argument 'pixels'"),
        ({"samples": [{"x": torch.full((1, 3, 32), torch.nan).bfloat16()}]}, ValueError, "no finite floats"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, error, message):
    model = Encoder().bfloat16()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        vitops.quantize(model, **options)
    assert not count_int8(model)
    assert all(each.training and not each._forward_pre_hooks for each in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
