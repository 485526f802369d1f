"""Encoders with no row. Each test also fails on any warning of ours."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.checkpoint import checkpoint

import vitops
from tests.support import encoders
from tests.support.encoders import ENCODERS, features, features_and_gradients, inputs_for, make_encoder
from tests.support.torchscript import needs_torchscript
from tests.support.towers import DEVICE, assert_near, make_inputs, make_tower, one_warning, run

pytestmark = [
    pytest.mark.usefixtures("small_calls_reach_our_op"),
    pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU these calls stay with SDPA"),
]


def compiled(model, **options):
    return vitops.compile(model, **{"backend": "aot_eager"} | options)


def pair(name, change, **options):
    stock = make_encoder(name, **options)
    return stock, change(copy.deepcopy(stock))


@pytest.mark.parametrize("name", ENCODERS)
def test_patch_and_unpatch(name, our_calls):
    stock, model = pair(name, vitops.patch)
    inputs = inputs_for(name)
    expected = features_and_gradients(stock, inputs)
    assert_near(features_and_gradients(model, inputs), expected)
    assert len(our_calls) == 3
    assert "blocks 0-2: attention patched; not compiled" in vitops.describe(model)
    assert_near(features_and_gradients(vitops.unpatch(model), inputs), expected, tolerance=0)
    assert not any("forward" in vars(each) for each in model.modules())


@pytest.mark.parametrize("name", ENCODERS)
@torch.no_grad()
def test_blocks_share_a_graph_and_new_sizes_compile_at_most_twice_more(name, our_calls, graphs):
    stock, model = pair(name, lambda model: compiled(model, backend="eager", fullgraph=True))
    counts = []
    # The first sizes are equal to one another, or to a width, and a compiler may take that for a rule.
    for batch, size in [(2, 4), (32, 8), (1, 4), (3, 5), (1, 7), (17, 4), (5, 3), (1, 2)]:
        our_calls.clear()
        assert_near(features(model, inputs_for(name, batch, size)), features(stock, inputs_for(name, batch, size)))
        assert len(our_calls) == 3
        counts.append(graphs())
    assert counts == [1, 1, 2, 2, 2, 2, 2, 2]
    assert "blocks 0-2: attention patched; compiled" in vitops.describe(model)


def test_training_on_padded_rows_under_inductor(our_calls, graphs):
    stock, model = pair(name := "handwritten", vitops.compile)
    for size in (4, 6):
        assert_near(*(features_and_gradients(each.train(), inputs_for(name, 3, size)) for each in (model, stock)))
    assert our_calls
    assert graphs() == 1


@pytest.mark.parametrize("change", [vitops.patch, compiled])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_lora(change, reentrant, our_calls):
    peft = pytest.importorskip("peft")
    stock, model = pair("clip", change)
    for each in (stock, model):
        torch.manual_seed(0)
        each.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        each.enable_input_require_grads()
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False), each)
    assert_near(*(features_and_gradients(each, inputs_for("clip")) for each in (model, stock)))
    assert len(our_calls) == 6


def test_dropout_draws_stocks_numbers():
    stock, model = pair("bert", compiled)
    assert_near(*(features_and_gradients(each.train(), inputs_for("bert")) for each in (model, stock)))


class CheckpointsItsCall(encoders.Block):
    def forward(self, x, mask=None):
        heads = x.unflatten(2, (2, 16)).transpose(1, 2)
        out = checkpoint(F.scaled_dot_product_attention, heads, heads, heads, use_reentrant=False)
        return self.mlp(out.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("change", [vitops.patch, compiled])
def test_a_checkpoint_inside_a_block(change):
    stock = make_encoder("handwritten")
    stock.blocks = nn.ModuleList([CheckpointsItsCall()])
    models = change(copy.deepcopy(stock)), stock
    assert_near(*(features_and_gradients(each, inputs_for("handwritten")) for each in models))


class CheckpointsAChild(encoders.Block):
    def __init__(self):
        super().__init__()
        self.child = encoders.Block()

    def forward(self, x, mask=None):
        return super().forward(checkpoint(self.child, x, use_reentrant=False))


def test_a_block_that_attends_and_checkpoints_a_child_that_does_too(our_calls):
    stock = make_encoder("handwritten")
    stock.blocks = nn.ModuleList([CheckpointsAChild()])
    models = vitops.patch(copy.deepcopy(stock)), stock
    assert_near(*(features_and_gradients(each, inputs_for("handwritten")) for each in models))
    assert len(our_calls) == 3


def test_a_checkpoint_around_a_block_whose_weights_are_recorded(graphs):
    stock, model = pair("clip", compiled, attn_implementation="eager")
    for each in (stock, model):
        apply_activation_checkpointing(each, check_fn=lambda x: type(x).__name__ == "CLIPEncoderLayer")
    with one_warning("outputs from inside the blocks were asked for"):
        assert_near(*(features_and_gradients(x, inputs_for("clip"), output_attentions=True) for x in (model, stock)))
    assert graphs() == 0


@torch.no_grad()
def test_hooks_and_hidden_states(graphs, our_calls):
    stock, model = pair("dinov2", compiled)
    inputs = inputs_for("dinov2")
    features(model, inputs)
    for each in (stock, model):
        each.encoder.layer[0].register_forward_hook(lambda module, args, out: 2 * out)
    assert_near(*(features(each, inputs, output_hidden_states=True) for each in (model, stock)))
    for each in (stock, model):
        each.encoder.layer[1].mlp.register_forward_hook(lambda module, args, out: -out)
    with one_warning("there are hooks inside it"):
        assert_near(features(model, inputs), features(stock, inputs))
    assert len(our_calls) == 9
    assert graphs() <= 2  # Some releases hand the blocks the new keyword.


LANGUAGE = encoders.TEXT | {"num_key_value_heads": 2, "head_dim": 16}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llava", {"vision_config": encoders.IMAGE | {"model_type": "clip_vision_model"}, "text_config": LANGUAGE}),
        ("gemma3", {"vision_config": encoders.IMAGE, "text_config": LANGUAGE, "mm_tokens_per_image": 16}),
    ],
)
@torch.no_grad()
def test_the_tower_is_served_and_the_decoder_is_not_compiled(name, fields, our_calls, graphs):
    transformers = pytest.importorskip("transformers")
    stock = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, image_token_index=63, **fields))
    model = compiled(copy.deepcopy(stock.eval()))
    inputs = encoders.images(1, 4) | {"input_ids": torch.tensor([[2, *[63] * 16, 5, 6]])}
    assert_near(model(**inputs).last_hidden_state, stock(**inputs).last_hidden_state)
    assert (len(our_calls), graphs()) == (3 + LANGUAGE["num_hidden_layers"], 1)
    assert vitops.describe(model.language_model).endswith("; not compiled")


class TakesACache(encoders.Block):
    def forward(self, x, cache=None):
        return super().forward(x)


@pytest.mark.parametrize("verb", [vitops.patch, vitops.compile])
def test_only_a_model_with_no_attention_is_refused(verb):
    assert "a decoder of TakesACache" in vitops.describe(verb(nn.Sequential(TakesACache(), TakesACache())))
    with pytest.raises(ValueError, match="Sequential holds no block that attends"):
        verb(model := nn.Sequential(nn.Linear(2, 2), nn.Softmax(1)))
    assert not any("forward" in vars(each) for each in model.modules())


@pytest.mark.filterwarnings("ignore:vitops.*fake tensors")  # torch 2.9 cannot compile its fused path.
@pytest.mark.parametrize("change", [vitops.patch, compiled])
@torch.no_grad()
def test_a_stack_that_shows_no_call_of_sdpa(change):
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 40, batch_first=True), 2).eval()
    model, x = change(copy.deepcopy(stock)), encoders.noise(2, 9, 32)
    for padding in (None, torch.arange(9) >= torch.tensor([[9], [4]])):
        assert_near(model(x, src_key_padding_mask=padding), stock(x, src_key_padding_mask=padding))
    assert "blocks 0-1: attention left as it is, because it never calls SDPA" in vitops.describe(model)


@torch.no_grad()
def test_a_block_in_no_container(our_calls):
    stock, x = encoders.Block(), encoders.noise(2, 9, 32)
    assert_near(compiled(copy.deepcopy(stock))(x), stock(x))
    assert len(our_calls) == 1


class Branches(encoders.Block):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


@torch.no_grad()
def test_fullgraph_raises_but_not_for_a_stack_beside_a_tower():
    x = encoders.noise(2, 9, 32).abs()
    with pytest.raises(RuntimeError, match=r"(?i)data.dependent"):
        compiled(nn.Sequential(Branches()), fullgraph=True)(x)
    model = compiled(nn.ModuleList([make_tower(), nn.Sequential(Branches())]), fullgraph=True)
    with one_warning("torch.compile cannot take it"):
        assert_near(model[1](x), Branches.forward(model[1][0], x))
    run(model[0], make_inputs(model[0]))
    assert vitops.describe(model).count("attention patched; compiled") == 1


class LoopsOverItsTokens(encoders.Block):
    def forward(self, x):
        return torch.cat([self.mlp(each) for each in super().forward(x).split(2, dim=1)], dim=1)


@torch.no_grad()
def test_code_that_depends_on_the_size_stops_compiling(graphs):
    stock = nn.Sequential(LoopsOverItsTokens(), LoopsOverItsTokens())
    model = compiled(copy.deepcopy(stock), backend="eager")
    with one_warning("it keeps needing new graphs"):
        for tokens in (4, 6, 8, 10, 12, 4):
            assert_near(model(encoders.noise(2, tokens, 32)), stock(encoders.noise(2, tokens, 32)))
    assert graphs() == 3


class Counts(encoders.Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


@torch.no_grad()
def test_a_value_that_keeps_changing_stops_compiling(graphs):
    stock, x = nn.Sequential(Counts()), encoders.noise(2, 5, 32)
    model = compiled(copy.deepcopy(stock), backend="eager")
    with one_warning("it keeps needing new graphs"):
        for _ in range(11):
            assert_near(model(x), stock(x))
    assert graphs() == 8


def test_gradual_unfreezing_does_not_count_as_new_sizes():
    model = compiled(nn.Sequential(encoders.Block()).requires_grad_(False), backend="eager")
    for tokens, parameter in enumerate(list(model.parameters())[:4], start=3):
        parameter.requires_grad_(True)
        model(encoders.noise(2, tokens, 32))
    assert vitops.describe(model).endswith("; compiled")


def test_a_hook_that_is_removed_before_the_backward_pass():
    (stock, model), gradients = pair("timm", compiled), []
    with one_warning("there are hooks inside it"):
        for each in (model, stock):
            each.train().set_grad_checkpointing()
            with each.blocks[1].mlp.register_forward_hook(lambda *_: None):
                loss = each(**inputs_for("timm")).sin().sum()
            gradients.append(torch.autograd.grad(loss, each.cls_token))
    assert_near(*gradients)


class InPlace(encoders.Block):
    def forward(self, x):
        return x.add_(super().forward(x))


@torch.no_grad()
def test_a_users_block_is_given_the_very_tensor():
    stock, results = nn.Sequential(InPlace(), InPlace()), []
    for each in (compiled(copy.deepcopy(stock)), stock):
        channels = encoders.noise(2, 32, 9)
        results.append((each(channels.transpose(1, 2)).transpose(1, 2).view(2, -1), channels))
    assert_near(*results)


class Settings(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize("is_scripted", [pytest.param(True, marks=needs_torchscript), False])
def test_a_scripted_module_and_a_config_that_is_a_dict(is_scripted):
    linear = nn.Linear(32, 32)
    model = nn.Sequential(encoders.Block(), torch.jit.script(linear) if is_scripted else linear, encoders.Block())
    model[0].config = Settings(width=32)
    assert "blocks 0, 2: attention patched" in vitops.describe(vitops.patch(model))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "tool",
    [
        pytest.param(lambda model, x: torch.jit.trace(model, x, check_trace=False), marks=needs_torchscript),
        pytest.param(lambda model, x: torch.jit.script(model), marks=needs_torchscript),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, fullgraph=True, backend="eager"),
    ],
    ids=["trace", "script", "export", "compile"],
)
@torch.no_grad()
def test_a_users_own_tracer_sees_stocks_code(tool, our_calls):
    stock, model = pair("timm", compiled)
    x = inputs_for("timm")["x"]
    assert_near(tool(model, x)(x), stock(x))
    assert not our_calls


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@torch.no_grad()
def test_a_copy_is_served_on_its_own_weights(duplicate, our_calls):
    stock, model = pair("bert", lambda model: compiled(model, backend="eager"))
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert_near(features(twin, inputs_for("bert")), features(stock, inputs_for("bert")))
    assert len(our_calls) == 3
