"""Code of a user's that looks like a library's, or that takes a module's place after a pass."""

import copy
import pickle

import pytest
import torch
import torch._functorch.config
from torch import nn

import vitops
from tests.support.towers import (
    ONE_OF_EACH_KIND,
    assert_near,
    attention_of,
    blocks_of,
    make_inputs,
    one_warning,
    rotary_of,
    run,
    stock_and_copy,
)

transformers = pytest.importorskip("transformers")


def compiled(tower):
    return vitops.compile(tower, backend="aot_eager")


@pytest.mark.parametrize("change", [vitops.patch, compiled, lambda tower: vitops.patch(tower, attention_only=True)])
@pytest.mark.parametrize("is_early", [True, False], ids=["before", "after a pass"])
@torch.no_grad()
def test_attention_registered_under_a_stock_name(monkeypatch, change, is_early):
    functions = transformers.AttentionInterface._global_mapping
    sdpa = functions["sdpa"]
    stock, tower = stock_and_copy()
    inputs = make_inputs(stock)
    if not is_early:
        run(change(tower), inputs)
    monkeypatch.setitem(functions, "sdpa", lambda module, q, *args, **kwargs: sdpa(module, 3 * q, *args, **kwargs))
    with one_warning("'sdpa' is not one of transformers' own"):
        assert_near(run(change(tower) if is_early else tower, inputs), run(stock, inputs))


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_shallow_copy_runs_its_own_modules(name):
    stock, tower = stock_and_copy(name)
    inputs, outputs = make_inputs(stock), []
    for each in map(copy.copy, (vitops.patch(tower), stock)):
        last = "post_layernorm" if name == "idefics3" else "merger"
        each._modules = each._modules | {last: nn.Identity()}
        outputs.append(run(each, inputs))
    assert_near(*outputs)
    for whole in (copy.deepcopy(tower), pickle.loads(pickle.dumps(tower))):
        assert vitops.describe(whole) == vitops.describe(tower)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
@torch.no_grad()
def test_a_layer_of_torch_that_mixes_tokens(name):
    stock, tower = stock_and_copy(name)
    for each in (stock, tower):
        blocks_of(each)[0].mlp = nn.Sequential(blocks_of(each)[0].mlp, nn.Softmax(dim=-2))
    inputs = make_inputs(stock)
    assert_near(vitops.export(tower).module()(*inputs), dict(run(stock, inputs)))
    assert_near(run(compiled(tower), inputs), run(stock, inputs))


def test_a_hooked_tower_that_resamples_positions_exports():
    stock, tower = stock_and_copy("glm4v")
    for each in (stock, tower):
        each.blocks[0].register_forward_hook(lambda module, args, out: 2 * out)
    inputs = make_inputs(stock)
    assert_near(vitops.export(tower).module()(*inputs), dict(run(stock, inputs)))


def test_a_rotary_subclass_swapped_in_later():
    stock, tower = stock_and_copy()

    class Slower(type(rotary_of(stock))):
        def forward(self, x, positions):
            return super().forward(x, positions // 2)

    for each in (stock, vitops.patch(tower)):
        rotary_of(each).__class__ = Slower
    assert_near(*(run(each, make_inputs(stock)) for each in (tower, stock)))


@torch._functorch.config.patch(donated_buffer=False)
def test_a_compiled_backward_runs_twice_with_the_documented_setting():
    stock, tower = stock_and_copy()
    for each in (stock, compiled(tower)):
        loss = run(each, make_inputs(stock)).pooler_output.square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_near(*(each.patch_embed.proj.weight.grad for each in (tower, stock)), 1e-4)


LATE_EDITS = {
    "a hook": lambda block: block.mlp.register_forward_hook(lambda module, args, out: 2 * out),
    "a module": lambda block: setattr(block, "mlp", nn.Tanh()),
    "a number": lambda block: setattr(attention_of(block), "scaling", 0.9),
    "a forward": lambda block: setattr(block.mlp, "forward", torch.tanh),
    "a class": lambda block: setattr(
        block.mlp, "__class__", type("Off", (nn.Module,), {"forward": lambda _, x: 0 * x})
    ),
}


@pytest.mark.filterwarnings("ignore:vitops")
@pytest.mark.parametrize("edit", LATE_EDITS)
@torch.no_grad()
def test_an_edit_after_a_compiled_pass(edit):
    stock, tower = stock_and_copy()
    inputs = make_inputs(stock)
    for _ in range(2):
        run(compiled(tower) if _ == 0 else tower, inputs)
    for each in (stock, tower):
        LATE_EDITS[edit](each.blocks[1])
    assert_near(run(tower, inputs), run(stock, inputs))
