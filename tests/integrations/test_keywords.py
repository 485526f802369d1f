"""Whatever a tower is called with, a patched one does what stock does."""

from itertools import combinations

import pytest
import torch

import vitops
from tests.support.calls import assert_same_outcome, precomputed
from tests.support.models import make_model, make_prompt
from tests.support.towers import (
    FAMILY_NAMES,
    GRID_NAMES,
    assert_near,
    make_inputs,
    one_warning,
    run,
    stock_and_copy,
)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.filterwarnings("ignore:vitops")
@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_keywords_for_the_kernel(name):
    stock, tower = stock_and_copy(name)
    vitops.patch(tower)
    inputs = make_inputs(stock, [(1, 2, 2)])
    tokens = run(stock, inputs, output_hidden_states=True).hidden_states[0].shape[-2]
    bias = torch.linspace(0, 99, tokens**2, device=inputs[0].device).sin().view(1, 1, tokens, tokens)
    for options in (
        {"is_causal": True},
        {"attention_mask": bias > 0},
        {"position_bias": bias},
        {"softcap": 2.0},
        {"scaling": 1.0},
        {"output_attentions": True},
        {"unheard_of": 1},
    ):
        assert_same_outcome(tower, stock, inputs, **options)


@pytest.mark.filterwarnings("ignore:vitops")
@pytest.mark.parametrize("name", GRID_NAMES)
def test_precomputed_keywords_and_odd_inputs(name):
    stock, tower = stock_and_copy(name)
    vitops.patch(tower)
    pixels, grid_thw = inputs = make_inputs(stock, [(1, 6, 2), (1, 2, 2)])
    # Of other images, so that it shows which of them are used.
    others = precomputed(stock, make_inputs(stock, [(1, 1, 6), (1, 2, 5)]))
    for count in (1, 2, len(others)):
        for names in combinations(others, count):
            assert_same_outcome(tower, stock, inputs, **{name: others[name] for name in names})
    assert_same_outcome(tower, stock, (pixels, None), **others)
    offsets = others["cu_seqlens"]
    for odd in (offsets[:-1], offsets + 4, offsets[1:], offsets.short(), offsets.tolist()):
        assert_same_outcome(tower, stock, inputs, cu_seqlens=odd)
    stacked = pixels.view(2, -1, *pixels.shape[2:]) if pixels.dim() == 5 else pixels.view(2, -1, pixels.shape[1])
    assert_same_outcome(tower, stock, (stacked, grid_thw))


def test_stacked_pixels_and_no_grid_use_our_attention():
    stock, tower = stock_and_copy()
    pixels, grid_thw = inputs = make_inputs(stock, [(1, 2, 2)] * 2)
    vitops.patch(tower)
    for given, options in (((pixels.view(2, 16, -1), grid_thw), {}), ((pixels, None), precomputed(stock, inputs))):
        assert_near(run(tower, given, **options), run(stock, inputs))
        assert vitops.explain(run, tower, given, **options).backend


def test_rows_in_raster_order_need_not_merge():
    stock, tower = stock_and_copy("paddleocr_vl")
    inputs = make_inputs(stock)[0][:, :15], torch.tensor([[1, 3, 5]], device=stock.device)
    assert_near(run(vitops.patch(tower), inputs), run(stock, inputs))


@pytest.mark.parametrize("how", [vitops.patch, lambda model: vitops.patch(model, attention_only=True), vitops.compile])
@pytest.mark.filterwarnings("ignore:vitops")
def test_the_language_models_attention_maps(how):
    model, prompt = make_model(), make_prompt()
    model.set_attn_implementation("eager")
    expected = model(**prompt, output_attentions=True).attentions
    assert_near(how(model)(**prompt, output_attentions=True).attentions, expected)


@pytest.mark.parametrize(
    ("name", "attention_only"), [("paddleocr_vl", False), ("paddleocr_vl", True), ("idefics3", False)]
)
def test_a_towers_own_attention_maps(name, attention_only):
    stock, tower = stock_and_copy(name, attn_implementation="eager")
    inputs = make_inputs(stock)
    vitops.patch(tower, attention_only=attention_only)
    with one_warning("transformers' own code"):
        assert_near(run(tower, inputs, output_attentions=True), run(stock, inputs, output_attentions=True))
    assert vitops.explain(run, tower, inputs).backend
