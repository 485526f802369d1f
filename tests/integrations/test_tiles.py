"""Towers of padded tiles."""

import pytest
import torch

import vitops
from tests.support.towers import assert_near, gradients, make_inputs, run, stock_and_copy


@pytest.fixture(params=["sdpa", "eager"])
def pair(request):
    stock, tower = stock_and_copy("idefics3", attn_implementation=request.param)
    return stock, vitops.patch(tower)


def test_masks_with_holes_and_no_mask(pair):
    stock, tower = pair
    pixels, mask = make_inputs(stock)
    holes = mask & (torch.arange(mask.numel(), device=mask.device).view(mask.shape) % 3 != 1)
    for each in (mask, holes, torch.ones_like(mask)):
        assert_near(gradients(tower, (pixels, each)), gradients(stock, (pixels, each)))
        assert vitops.explain(tower, pixels, each).backend
    assert_near(tower(pixels), stock(pixels))


@pytest.mark.filterwarnings("ignore:vitops")
def test_a_tile_that_is_all_padding(pair):
    stock, tower = pair
    inputs = make_inputs(stock, [(1, 3, 4), (1, 0, 0)])
    assert_near(run(tower, inputs), run(stock, inputs))


@pytest.mark.filterwarnings("ignore:vitops. attention runs on transformers")
def test_a_mask_that_is_more_than_padding(pair):
    stock, tower = pair
    states = torch.linspace(0, 999, 2 * 6 * 48, device=stock.device).cos().view(2, 6, 48)
    causal = torch.ones(2, 1, 6, 6, dtype=torch.bool, device=stock.device).tril()
    for mask in (causal, causal[:, :, 2:3] * -1.0):
        assert_near(tower.encoder(states, mask), stock.encoder(states, mask))
        assert_near(torch.compile(tower.encoder, backend="eager")(states, mask), stock.encoder(states, mask))


@pytest.mark.parametrize("how", [vitops.patch, lambda tower: vitops.compile(tower, backend="eager")])
def test_under_flash_attention_padded_tokens_attend_to_nothing(how):
    stock, tower = stock_and_copy("idefics3")
    tower.config._attn_implementation_internal = "flash_attention_2"
    pixels, mask = make_inputs(stock)
    for layer in stock.encoder.layers:
        layer.self_attn.out_proj.register_forward_pre_hook(lambda _, args: args[0] * mask.flatten(1).unsqueeze(2))
    assert_near(how(tower)(pixels, mask), stock(pixels, mask))
