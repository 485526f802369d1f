"""Towers with SAM's attention, patched. Each test also fails on any warning of ours."""

import copy
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import vitops
from tests.support.encoders import features, features_and_gradients, noise
from tests.support.sam import EVERY_KIND, code_of, make_sam, sam_inputs
from tests.support.torchscript import needs_torchscript
from tests.support.towers import DEVICE, assert_near, one_warning
from vitops.integrations.attention import choice
from vitops.integrations.transformers.sam import choice as sam_choice

pytestmark = [
    pytest.mark.usefixtures("small_calls_reach_our_op"),
    pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, small calls in float32 stay with stock"),
]
PATCHED = "attention patched, with its bias as two tables"
WEIGHTS = "its weights may be wanted"


def pair(*kind, **changes):
    stock = make_sam(*kind, **changes)
    return stock, vitops.patch(copy.deepcopy(stock))


def assert_same_training(model, stock, inputs=None, **options):
    inputs = inputs or sam_inputs()
    assert_near(features_and_gradients(model, inputs), features_and_gradients(stock, inputs), **options)
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if "rel_pos" in name and theirs.requires_grad:
            assert theirs.grad.any()
            assert_near(ours.grad, theirs.grad, **options)


@pytest.mark.parametrize(("name", "implementation"), EVERY_KIND)
def test_patch_and_unpatch(name, implementation, biased_calls):
    stock, model = pair(name, implementation)
    assert_same_training(model, stock, sam_inputs(name))
    assert len(biased_calls) == 3
    assert f"blocks 0-2: {PATCHED}; not compiled" in vitops.describe(model)
    assert_same_training(vitops.unpatch(model), stock, sam_inputs(name), tolerance=0)
    assert not any("forward" in vars(each) for each in model.modules())
    assert "not patched" in vitops.describe(model)


@pytest.mark.parametrize("name", ["vitdet", "deepseek_ocr2"])
def test_tables_are_resized(name, biased_calls):
    stock, model = pair(name, use_abs_pos=False)
    assert_same_training(model, stock, sam_inputs(name, 1, 12, 28))
    assert len(biased_calls) == 3


@pytest.mark.parametrize("name", ["sam", "seggpt", "vitdet"])
def test_attention_maps_are_stocks(name, biased_calls):
    stock, model = pair(name)
    with one_warning(WEIGHTS):
        found = model(**sam_inputs(name), output_attentions=True).attentions
    assert len(found) == 3
    assert_near(found, stock(**sam_inputs(name), output_attentions=True).attentions, tolerance=0)
    assert not biased_calls
    model(**sam_inputs(name), output_hidden_states=True)
    assert len(biased_calls) == 3


def by_hook(module, seen):
    module.register_forward_hook(lambda module, args, outputs: seen.append(outputs[1]))


def by_wrapper(module, seen):
    inner = module.forward
    module.forward = lambda **given: seen.append((outputs := inner(**given))[1]) or outputs


@pytest.mark.parametrize("watch", [by_hook, by_wrapper])
def test_user_code_sees_eager_weights(watch, biased_calls):
    (_, model), seen = pair(), []
    watch(model.layers[1].attn, seen)
    with one_warning(WEIGHTS):
        model(**sam_inputs())
    assert seen[0].shape == (4, 25, 25)
    assert len(biased_calls) == 2


def test_a_global_hook_sees_eager_weights(biased_calls):
    _, model = pair()
    with torch.nn.modules.module.register_module_forward_hook(lambda *given: None), one_warning(WEIGHTS):
        model(**sam_inputs())
    assert not biased_calls


def test_a_users_block_sees_eager_weights(biased_calls):
    class Block(code_of("sam").SamVisionLayer):
        def forward(self, states):
            return states * self.attn(states)[1].max()

    model = make_sam()
    model.layers[1].__class__ = Block
    with one_warning(WEIGHTS):
        vitops.patch(model)(**sam_inputs())
    assert len(biased_calls) == 2


def test_hooks_that_cannot_see_weights_keep_our_op(biased_calls):
    stock, model = pair("sam", "sdpa")
    for each in (stock, model):
        each.layers[0].attn.qkv.register_forward_hook(lambda module, args, out: out.flip(1))
        each.layers[0].attn.proj.register_forward_pre_hook(lambda module, args: args[0].flip(2))
        each.layers[1].attn.register_forward_hook(lambda module, args, out: (out[0] * 2, out[1]))
    assert_same_training(model, stock)
    assert len(biased_calls) == 3


@pytest.mark.parametrize("where", ["hook", "inner hook", "dropout"])
def test_the_input_of_proj_may_be_overwritten(where, biased_calls):
    def silence_a_head(module, args):
        args[0][..., :16] = 0

    stock, model = pair()
    for each in (stock, model):
        attention = each.layers[1].attn
        if where != "hook":
            first = torch.nn.Dropout(1.0, inplace=True) if where == "dropout" else torch.nn.Identity()
            attention.proj = torch.nn.Sequential(first, attention.proj)
        if where != "dropout":
            list(attention.proj.modules())[-1].register_forward_pre_hook(silence_a_head)
    assert_near(features_and_gradients(model, sam_inputs()), features_and_gradients(stock, sam_inputs()))
    assert len(biased_calls) == 3


@pytest.mark.parametrize(("implementation", "rate", "calls"), [("eager", 0.3, 0), ("eager", 1e-9, 0), ("sdpa", 0.3, 3)])
def test_dropout(implementation, rate, calls, biased_calls):
    """SAM's class for SDPA ignores the rate."""
    stock, model = pair("sam", implementation, attention_dropout=rate)
    with nullcontext() if calls else one_warning("attention dropout"):
        assert_same_training(model.train(), stock.train())
    assert len(biased_calls) == calls
    assert_same_training(model.eval(), stock.eval())
    assert len(biased_calls) == calls + 3


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_changed_setting_needs_a_new_proof(implementation, biased_calls):
    stock, model = pair("sam", implementation)
    for each in (stock, model):
        each.layers[1].attn.scale = 0.7
    with one_warning("scale has changed"):
        assert_same_training(model, stock)
    assert (
        "block 1: attention patched, with its bias as two tables, but its last call did not reach"
        in vitops.describe(model)
    )
    assert_same_training(vitops.patch(model), stock)
    assert len(biased_calls) == 2 + 3


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("where", ["instance", "class", "subclass"])
def test_a_replaced_method_runs(where, is_early, biased_calls, monkeypatch):
    stock, model = make_sam(), make_sam()
    kind = type(stock.layers[0].attn)
    method = kind.get_rel_pos

    def doubled(*given):
        return 2 * method(None, *given[-3:])

    if not is_early:
        vitops.patch(model)
    subclass = type("Mine", (kind,), {"get_rel_pos": doubled})
    for layer in (*stock.layers, *model.layers):
        edits = {"instance": (layer.attn, "get_rel_pos", doubled), "class": (kind, "get_rel_pos", doubled)}
        monkeypatch.setattr(*edits.get(where, (layer.attn, "__class__", subclass)))
    with one_warning("get_rel_pos"):
        assert_same_training(vitops.patch(model) if is_early else model, stock, tolerance=0)
    assert not biased_calls


def test_a_function_that_is_replaced_later_runs(biased_calls, monkeypatch):
    (stock, model), code = pair("vitdet"), code_of("vitdet")
    monkeypatch.setattr(code, "get_rel_pos", lambda *given, inner=code.get_rel_pos: 2 * inner(*given))
    with one_warning("get_rel_pos has been replaced"):
        assert_same_training(model, stock, tolerance=0)
    assert not biased_calls


def test_another_formula_is_found_by_trial(biased_calls, monkeypatch):
    code = code_of("vitdet")
    # This stands for a release that resizes its tables in another way. Its globals make it transformers' own.
    source = "lambda q, k, table, inner=get_rel_pos: inner(q, k, table[: 2 * q - 1])"
    monkeypatch.setattr(code, "get_rel_pos", eval(source, vars(code)))
    with one_warning("a tiny copy gives other outputs"):
        stock, model = pair("vitdet")
    assert_same_training(model, stock, sam_inputs("vitdet", 1, 12, 12), tolerance=0)
    assert not biased_calls
    assert "blocks 0-2: attention left as it is, because VitDetAttention in transformers" in vitops.describe(model)


def test_a_tower_with_no_tables_is_an_ordinary_encoder():
    stock, model = pair("sam", "sdpa", use_rel_pos=False)
    assert_same_training(model, stock)
    assert "attention patched; not compiled" in vitops.describe(model)


def test_patching_draws_no_random_numbers_and_works_on_meta():
    model = make_sam(attention_dropout=0.5).to("meta")
    before = torch.get_rng_state()
    with torch.device("meta"):
        assert PATCHED in vitops.describe(vitops.patch(model))
        assert model(torch.empty(1, 3, 20, 20))[0].is_meta
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("name", ["sam", "vitdet"])
def test_a_copy_has_its_own_tables(name, clone, biased_calls):
    stock, model = pair(name)
    twin = clone(model)
    next(each for each in model.modules() if hasattr(each, "rel_pos_h")).rel_pos_h.data.zero_()
    assert_same_training(twin, stock)
    assert len(biased_calls) == 3


def test_autocast(biased_calls):
    stock, model = pair("sam", "sdpa")
    exact = features_and_gradients(stock, sam_inputs())
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (features_and_gradients(each, sam_inputs()) for each in (model, stock))
    assert len(biased_calls) == 3
    assert ours[0]["last_hidden_state"].dtype == theirs[0]["last_hidden_state"].dtype
    assert (ours[1] - exact[1]).norm() <= 2 * (theirs[1] - exact[1]).norm()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant, biased_calls):
    stock, model = pair()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same_training(model.train(), stock.train())
    assert len(biased_calls) == 6


def test_a_checkpoint_repeats_the_path_of_its_forward_pass(biased_calls):
    _, model = pair("sam", "sdpa")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with type("Users", (torch.overrides.BaseTorchFunctionMode,), {})():
        out = model.train()(**sam_inputs())[0]
    out.sum().backward()
    assert not biased_calls


def test_second_derivatives(biased_calls):
    def penalty_gradients(model):
        pixels = sam_inputs()["pixel_values"].requires_grad_()
        (slope,) = torch.autograd.grad(model(pixels)[0].sin().sum(), pixels, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), list(model.layers[1].attn.parameters()))

    stock, model = pair()
    assert_near(penalty_gradients(model), penalty_gradients(stock))
    assert len(biased_calls) == 3


def test_lora(biased_calls):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    stock = peft.get_peft_model(make_sam(), peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False))
    assert_same_training(vitops.patch(copy.deepcopy(stock)), stock)
    assert len(biased_calls) == 3


@pytest.mark.parametrize("is_early", [False, True])
@torch.no_grad()
def test_offloaded_weights(is_early, biased_calls):
    accelerate = pytest.importorskip("accelerate")
    stock, model = pair() if is_early else (make_sam(), make_sam())
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_near(features(model if is_early else vitops.patch(model), sam_inputs()), features(stock, sam_inputs()))
    assert len(biased_calls) == 3


@torch.no_grad()
def test_quantize(biased_calls):
    """A last bit can decide how a value rounds to int8, so each of stock's layers checks our input, then takes it."""
    stock, model = map(vitops.quantize, pair())
    inputs = []

    def take_ours(layer, args):
        ours = inputs.pop(0).view_as(args[0])
        assert_near(ours, args[0])
        return ours

    for name, layer in stock.named_modules():
        if name.endswith(("qkv", "proj", "lin1", "lin2")):
            layer.register_forward_pre_hook(take_ours)
            model.get_submodule(name).register_forward_pre_hook(lambda layer, args: inputs.append(args[0].clone()))
    assert_near(features(model, sam_inputs()), features(stock, sam_inputs()))
    assert len(biased_calls) == 3
    assert "int8: 12 of the blocks' 12 linear layers" in vitops.describe(model)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@torch.no_grad()
def test_a_traced_graph_needs_no_vitops():
    stock, model = pair("sam", "sdpa")
    states = noise(1, 5, 5, 32)
    traced = torch.jit.trace(model.layers[1], states)
    torch.jit.save(traced, io.BytesIO())
    assert "vitops::" not in str(traced.inlined_graph)
    assert_near(traced(states), stock.layers[1](states))


@torch.no_grad()
def test_an_exported_graph_needs_no_vitops():
    stock, model = pair("sam", "sdpa")
    states = noise(1, 5, 5, 32)
    exported = torch.export.export(model.layers[1], (states,))
    assert "vitops" not in str(exported.graph)
    assert_near(exported.module()(states), stock.layers[1](states))


def test_transforms_and_a_chosen_kernel_keep_stock(biased_calls):
    stock, model = pair()
    states = (noise(1, 5, 5, 32),)
    assert_near(*(torch.func.jvp(each.layers[1], states, states) for each in (model, stock)), tolerance=0)
    with sdpa_kernel(SDPBackend.MATH):
        pair("sam", "sdpa")[1](**sam_inputs())
    assert not biased_calls


@pytest.mark.parametrize(
    ("side", "leads", "stores_scores", "is_ours"),
    [
        (4, True, True, False),
        (14, True, False, True),
        (14, False, True, False),
        (32, False, False, False),
        (32, False, True, True),
    ],
)
def test_which_calls_pay(side, leads, stores_scores, is_ours, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(choice, "_leads_sdpa", lambda dtype: leads)
    assert sam_choice.suits_our_op(torch.empty(2, side, side, 768), stores_scores) == is_ours
