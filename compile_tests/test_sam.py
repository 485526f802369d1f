"""Towers with SAM's attention, compiled. Each test also fails on any warning of ours."""

import copy

import pytest
import torch
from functorch.compile import min_cut_rematerialization_partition, nop
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

import vitops
from tests.support.encoders import features, features_and_gradients, noise
from tests.support.sam import EVERY_KIND, code_of, make_sam, sam_inputs
from tests.support.towers import DEVICE, assert_near
from vitops.integrations.inductor import recompute

pytestmark = [
    pytest.mark.usefixtures("small_calls_reach_our_op"),
    pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, small calls in float32 stay with stock"),
]
QUICK = [("sam", "sdpa"), ("vitdet", "eager")]
KINDS = [pytest.param(*kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in EVERY_KIND]


def pair(*kind, backend="eager", **changes):
    stock = make_sam(*kind, **changes)
    return stock, vitops.compile(copy.deepcopy(stock), backend=backend, fullgraph=True)


@pytest.mark.parametrize(("name", "implementation"), KINDS)
def test_blocks_of_one_kind_share_a_graph(name, implementation, biased_calls, graphs):
    stock, model = pair(name, implementation)
    for batch in (2, 3):
        inputs = sam_inputs(name, batch)
        assert_near(features_and_gradients(model, inputs), features_and_gradients(stock, inputs))
        if batch == 2 or torch.__version__ >= "2.14":  # torch 2.9 cannot make the batch alone a symbol.
            assert graphs() == (1 if name == "seggpt" else 2)  # SegGPT has no windows.
    assert len(biased_calls) == 6
    assert "blocks 0-2: attention patched, with its bias as two tables; compiled" in vitops.describe(model)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "implementation"), [("sam", "eager"), *(pytest.param(*each, marks=pytest.mark.slow) for each in QUICK)]
)
@torch.no_grad()
def test_one_graph(name, implementation, dynamic, biased_calls):
    stock = make_sam(name, implementation)
    model = torch.compile(vitops.patch(copy.deepcopy(stock)), backend="eager", fullgraph=True, dynamic=dynamic)
    assert_near(features(model, sam_inputs(name)), features(stock, sam_inputs(name)))
    assert len(biased_calls) == 3


@pytest.mark.parametrize("has_hooks", [True, pytest.param(False, marks=pytest.mark.slow)])
@torch.no_grad()
def test_attention_maps_between_compiled_calls(has_hooks, biased_calls):
    """transformers installs its output hooks at first use, which may come before the block compiles or after."""
    stock, model = pair(num_hidden_layers=1)
    model(**sam_inputs(), output_hidden_states=has_hooks)
    with pytest.warns(UserWarning, match="vitops"):
        found = features(model, sam_inputs(), output_attentions=True)
    assert_near(found, features(stock, sam_inputs(), output_attentions=True), tolerance=0)
    model(**sam_inputs(), output_hidden_states=True)
    assert len(biased_calls) == 2


@pytest.mark.parametrize("name", [pytest.param("scale", marks=pytest.mark.slow), "get_rel_pos"])
@torch.no_grad()
def test_a_shared_graph_does_not_hide_an_edit(name, biased_calls):
    stock, model = pair(num_hidden_layers=2, global_attn_indexes=[])
    model(**sam_inputs())
    for each in (stock, model):
        setattr(each.layers[1].attn, name, 0.7 if name == "scale" else lambda q, k, table: table[:q].expand(k, -1, -1))
    with pytest.warns(UserWarning, match=f"vitops.*{name}"):
        assert_near(features(model, sam_inputs()), features(stock, sam_inputs()))
    assert len(biased_calls) == 3


REPLACEMENTS = {
    "add_decomposed_relative_positions": lambda scores, *rest: scores,
    "get_rel_pos": lambda q, k, table: table[:q].expand(k, -1, -1),  # Stock's is wrapped by torch.jit.
}


@pytest.mark.parametrize("name", REPLACEMENTS)
@pytest.mark.parametrize("is_one_graph", [pytest.param(False, marks=pytest.mark.slow), True])
@torch.no_grad()
def test_a_graph_does_not_hide_a_replaced_function(name, is_one_graph, biased_calls, monkeypatch):
    stock, code = make_sam("vitdet", num_hidden_layers=1), code_of("vitdet")
    model = vitops.patch(copy.deepcopy(stock))
    model = (torch.compile if is_one_graph else vitops.compile)(model, backend="eager", fullgraph=True)
    model(**sam_inputs())
    monkeypatch.setattr(code, name, REPLACEMENTS[name])
    with pytest.warns(UserWarning, match=f"vitops.*{name}"):
        assert_near(features(model, sam_inputs()), features(stock, sam_inputs()))
    assert len(biased_calls) == 1


@pytest.mark.slow
@torch.no_grad()
def test_a_shared_graph_does_not_hide_a_wrapper():
    _, model = pair(num_hidden_layers=2, global_attn_indexes=[])
    model(**sam_inputs())
    inner = model.layers[1].attn.forward
    model.layers[1].attn.forward = lambda **given: ((outputs := inner(**given))[0] * outputs[1].max(), None)
    with pytest.warns(UserWarning, match="vitops.*weights"):
        model(**sam_inputs())


@pytest.mark.slow
def test_checkpointing_autocast_and_device_hooks(biased_calls):
    hooks = pytest.importorskip("accelerate.hooks")
    stock, model = pair(num_hidden_layers=1, backend="aot_eager")
    hooks.add_hook_to_module(model.layers[0], hooks.AlignDevicesHook(torch.device("cpu")))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_near(features_and_gradients(model.train(), sam_inputs()), features_and_gradients(stock, sam_inputs()))
    assert len(biased_calls) == 2
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_near(features(model.eval(), sam_inputs()), features(stock, sam_inputs()), tolerance=0.05)
    assert biased_calls[2].dtype == torch.bfloat16


def saved_for_backward(block, states):
    """The values that are kept, less the weights, in units of the block's input."""
    kept, weights = {}, {each.untyped_storage().data_ptr() for each in block.parameters()}

    def note(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        block(states)
    return sum(size for address, size in kept.items() if address not in weights) / states.nbytes


@pytest.mark.parametrize(("is_large", "most"), [pytest.param(False, 10.5, marks=pytest.mark.slow), (True, 7.5)])
def test_training_keeps_little(is_large, most, monkeypatch):
    """A block keeps its input, its attention's output and that projected, and the MLP's hidden layer, 4 times as wide.

    A small one keeps q, k and v too. This runs Inductor's passes and its partitioner, and generates no code.
    """
    monkeypatch.setattr(recompute, "_MANY_TOKENS", 1 if is_large else 4096)

    def inductor(graph, inputs, config_patches):
        def partition(joint, *args, **kwargs):
            config_patches["joint_custom_post_pass"](joint.graph)
            return min_cut_rematerialization_partition(joint, *args, compiler="inductor", **kwargs)

        return aot_autograd(fw_compiler=nop, partition_fn=partition, decompositions=select_decomp_table())(
            graph, inputs
        )

    monkeypatch.setattr("vitops._internals.torch.inductor", inductor)
    stock, model = pair("sam", "sdpa", backend="inductor", mlp_dim=128, num_hidden_layers=1, global_attn_indexes=[0])
    assert_near(features_and_gradients(model, sam_inputs()), features_and_gradients(stock, sam_inputs()))
    assert saved_for_backward(model.layers[0], noise(2, 5, 5, 32).requires_grad_()) < most


@pytest.mark.slow
def test_what_is_recomputed_draws_no_new_numbers(monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(recompute, "_MANY_TOKENS", 1)
    torch.manual_seed(0)
    tower = make_sam("vitdet", num_hidden_layers=1, window_block_indices=[0], dropout_prob=0.2)
    lora = peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False, lora_dropout=0.3)
    stock = peft.get_peft_model(tower, lora).train()
    model = vitops.compile(copy.deepcopy(stock), fullgraph=True)
    assert_near(features_and_gradients(model, sam_inputs()), features_and_gradients(stock, sam_inputs()))
