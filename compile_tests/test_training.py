"""Training a compiled tower as users do, against stock."""

import copy

import pytest
import torch

import vitops
from tests.support.towers import DEVICE, GRIDS, assert_near, blocks_of, gradients, make_inputs, run, stock_and_copy


def whole(tower, backend):
    return torch.compile(vitops.patch(tower), fullgraph=True, dynamic=True, backend=backend)


def by_block(tower, backend):
    return vitops.compile(tower, backend=backend)


@pytest.fixture(params=["qwen2_5_vl", "idefics3"])
def pair(request):
    return [tower.train() for tower in stock_and_copy(request.param)]


@pytest.fixture(
    params=[
        (by_block, "aot_eager"),
        pytest.param((by_block, "inductor"), marks=pytest.mark.slow),
        pytest.param((whole, "inductor"), marks=pytest.mark.slow),
    ],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def compile_tower(request):
    how, backend = request.param
    return lambda tower: how(tower, backend)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(pair, compile_tower, reentrant):
    stock, tower = pair
    inputs = make_inputs(stock)
    expected = gradients(stock, inputs)
    tower.gradient_checkpointing_enable({"use_reentrant": reentrant})
    compiled = compile_tower(tower)
    assert_near(gradients(tower, inputs, compiled), expected)


def test_bfloat16_autocast(pair, compile_tower):
    stock, tower = pair
    inputs, compiled = make_inputs(stock), compile_tower(tower)

    def error(model, call):
        def under_autocast(*args, **kwargs):
            with torch.autocast(DEVICE, dtype=torch.bfloat16):
                return call(*args, **kwargs)

        return (gradients(model, inputs, under_autocast) - exact).norm()

    exact = gradients(copy.deepcopy(stock).double(), (inputs[0].double(), inputs[1]))
    assert 0 < error(tower, compiled) <= 2 * error(stock, stock)


def test_frozen_tower(pair, compile_tower):
    """Only what follows the blocks learns, as when a tower is first joined to a language model."""
    for each in pair:
        each.requires_grad_(False)
        (each.merger if hasattr(each, "merger") else each.post_layernorm).requires_grad_(True)
    stock, tower = pair
    inputs = make_inputs(stock)
    assert_near(gradients(tower, inputs, compile_tower(tower)), gradients(stock, inputs))
    assert all(parameter.grad is None for parameter in blocks_of(tower)[0].parameters())


@pytest.mark.parametrize("lora_first", [True, False])
def test_lora(pair, compile_tower, lora_first):
    peft = pytest.importorskip("peft")

    def add_lora(tower):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["qkv", "proj", "k_proj", "out_proj"], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, tower)

    stock, tower = add_lora(pair[0]), pair[1]
    if lora_first:
        compiled = compile_tower(add_lora(tower))
    else:
        compiled = compile_tower(tower)
        add_lora(tower)
    inputs = make_inputs(stock)
    assert_near(gradients(tower, inputs, compiled), gradients(stock, inputs))
    assert {"lora" in name for name, each in tower.named_parameters() if each.grad is not None} == {True}


def test_fine_tune_follows_stock(pair, compile_tower):
    def losses(model, call):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.01 if hasattr(model, "merger") else 0.5, momentum=0.5)
        curve = []
        for step in range(12):
            outputs = run(call, make_inputs(model, [GRIDS[0], GRIDS[4]][step % 2]))
            loss = (outputs.get("pooler_output", outputs[0]) - 1).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            curve.append(loss.item())
        return curve

    stock, tower = pair
    expected = losses(stock, stock)
    assert expected[-1] < expected[1] / 2
    assert losses(tower, compile_tower(tower)) == pytest.approx(expected, rel=1e-4)
