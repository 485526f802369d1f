"""`vitops.quantize`: what it changes, what it leaves, and what goes on working."""

import copy
import io
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vitops
from tests.support.any_model import model_and_inputs, outputs_of
from tests.support.models import make_model
from tests.support.torchscript import needs_torchscript
from tests.support.towers import FAMILY_NAMES, blocks_of, every_family, make_inputs, one_warning, run, stock_and_copy
from vitops.cli.bench.race import relative_error
from vitops.integrations.int8 import layer as int8_layer
from vitops.integrations.int8.layer import Int8Linear

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def int8_names(model):
    return [name for name, each in model.named_modules() if isinstance(each, Int8Linear)]


def features(tower):
    return run(tower, make_inputs(tower)).last_hidden_state


@pytest.fixture
def towers():
    """Stock, and a quantised copy."""
    stock, tower = stock_and_copy()
    return stock, vitops.quantize(tower)


@pytest.mark.parametrize("name", every_family(FAMILY_NAMES))
def test_a_family_is_near_stock_patched_or_not(name):
    stock, tower = stock_and_copy(name)
    assert vitops.quantize(tower) is tower
    assert all(map(int8_names, blocks_of(tower)))
    for _ in range(2):
        assert 1e-3 < relative_error(features(tower), features(stock)) < 0.1
        vitops.patch(tower)


@pytest.mark.parametrize("name", ["CLIPModel", "WhisperModel", "T5Model", "BertModel"])
def test_any_encoder_and_no_decoder(name):
    stock, inputs = model_and_inputs(getattr(transformers, name))
    model = vitops.quantize(copy.deepcopy(stock))
    assert not [each for each in int8_names(model) if each.startswith("decoder")]
    assert "in float" not in vitops.describe(model)
    assert 1e-3 < max(map(relative_error, outputs_of(model, inputs), outputs_of(stock, inputs))) < 0.2


def test_only_the_blocks_change_and_they_shrink_to_a_quarter():
    model = make_model()
    before = {name: x.clone() for name, x in model.named_parameters() if ".blocks." not in name}
    assert all(".visual.blocks." in name for name in int8_names(vitops.quantize(model)))
    assert all(torch.equal(model.get_parameter(name), x) for name, x in before.items())
    stock, tower = stock_and_copy(hidden_size=256, intermediate_size=700)
    sizes = [len(pickle.dumps(each.blocks)) for each in (vitops.quantize(tower), stock)]
    assert 0.25 < sizes[0] / sizes[1] < 0.27


def test_load_state_dict(towers):
    stock, tower = towers
    before = features(tower)
    tower.load_state_dict(tower.state_dict())
    assert torch.equal(features(tower), before)
    for each in stock.parameters():
        each.mul_(0.8)
    for assign in (False, True):
        tower.load_state_dict(copy.deepcopy(stock.state_dict()), assign=assign)
        assert torch.equal(features(tower), features(vitops.quantize(copy.deepcopy(stock))))
    state, name = stock.state_dict(), "blocks.0.attn.qkv.weight"
    with pytest.raises(RuntimeError, match=f"size mismatch for {name}"):
        tower.load_state_dict(state | {name: state[name][1:]})
    tower.load_state_dict({key: x.bfloat16() for key, x in state.items()}, assign=True)
    assert {x.dtype for x in tower.state_dict().values()} == {torch.bfloat16}
    tower.blocks[0].attn.qkv.register_load_state_dict_pre_hook(
        lambda _, given, prefix, *rest: given.update(
            {name: given.pop(f"{prefix}old")} if f"{prefix}old" in given else {}
        )
    )
    tower.load_state_dict({key.replace("0.attn.qkv.weight", "0.attn.qkv.old"): x for key, x in state.items()})
    del state[name]
    assert tuple(tower.load_state_dict(state, strict=False)) == ([name], [])


def test_copies_and_casts(towers):
    stock, tower = towers
    expected, file = features(tower), io.BytesIO()
    torch.save(vitops.patch(tower), file)
    for each in (copy.deepcopy(tower), torch.load(io.BytesIO(file.getvalue()), weights_only=False), tower):
        assert torch.equal(features(vitops.unpatch(each)), expected)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        cast = copy.deepcopy(tower).to(dtype)
        layer, uncast = cast.blocks[0].attn.qkv, tower.blocks[0].attn.qkv
        assert (
            features(cast).dtype == layer.weight.dtype == cast.state_dict()["blocks.0.attn.qkv.weight"].dtype == dtype
        )
        assert torch.equal(layer.float().weight, uncast.weight)
        assert relative_error(features(cast.to(dtype)), features(stock)) < 0.1
    assert torch.equal(features(copy.deepcopy(tower).type(torch.float32)), expected)
    empty = copy.deepcopy(tower).to("meta")
    assert all(x.is_meta for x in empty.state_dict().values())
    empty.blocks.load_state_dict(stock.blocks.state_dict(), assign=True)
    assert torch.equal(empty.blocks[0].attn.qkv.weight, tower.blocks[0].attn.qkv.weight)


def test_autocast_and_the_default_dtype_change_no_weight(towers):
    stock, tower = towers
    device = next(stock.parameters()).device
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
            layer = vitops.quantize(stock).blocks[0].attn.qkv
            assert layer(torch.ones(2, 48, dtype=torch.float32, device=device)).dtype == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(layer.weight, tower.blocks[0].attn.qkv.weight)
    assert not layer.weight.codes.is_inference()


def test_gradients_pass_through_and_training_is_told(towers):
    layer = towers[1].blocks[0].mlp.down_proj
    x = torch.randn(2, 9, 40, generator=torch.Generator().manual_seed(0)).to(layer.bias.device).requires_grad_()
    with torch.enable_grad():
        exact = torch.autograd.grad(F.linear(x, layer.weight.clone(), layer.bias).cumsum(-1).sum(), (x, layer.bias))
        torch.testing.assert_close(
            torch.autograd.grad(layer(x).cumsum(-1).sum(), (x, layer.bias)), exact, rtol=1e-4, atol=1e-4
        )
        int8_layer._warn_once.cache_clear()
        with one_warning("training leaves the int8 weights as they are"):
            features(towers[1].train())


@pytest.mark.parametrize("rows", [3, 300])
def test_gradients_in_bfloat16(towers, rows):
    layer = copy.deepcopy(towers[1].blocks[0].mlp.down_proj)
    weight, generator = layer.weight.double(), torch.Generator().manual_seed(0)
    x, grad = (torch.randn(rows, width, generator=generator).to(weight.device).bfloat16() for width in (40, 48))
    with torch.enable_grad():
        (found,) = torch.autograd.grad(layer.bfloat16()(x.requires_grad_()), x, grad)
    exact = grad.double() @ weight
    assert (found - exact).norm() < torch.finfo(torch.bfloat16).eps * exact.norm()


@pytest.mark.parametrize("is_lora_first", [True, False])
@pytest.mark.filterwarnings("ignore:vitops. training leaves")
def test_lora_trains_and_is_told_why_it_cannot_merge(is_lora_first):
    peft = pytest.importorskip("peft")
    stock, tower = stock_and_copy()
    config = peft.LoraConfig(r=16, target_modules=["qkv"], init_lora_weights=False)
    gradients = []
    for each in (stock, tower if is_lora_first else vitops.quantize(tower)):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(each, config)
        with torch.enable_grad():
            features(each if each is stock else vitops.quantize(each)).cumsum(-1).sum().backward()
        gradients.append(each.blocks[0].attn.qkv.lora_A.default.weight.grad)
    assert "blocks.0.attn.qkv.base_layer" in int8_names(tower)
    assert "in float, because it is an adapter: blocks.0.attn.qkv.lora_A.default" in vitops.describe(tower)
    assert relative_error(*gradients) < 0.2
    with pytest.raises(RuntimeError, match="as merging an adapter does"):
        tuned.merge_and_unload()


class ReadsItsWeight(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.first, self.second = mlp.up_proj, mlp.down_proj

    def forward(self, x):
        return self.second(F.linear(x, self.first.weight).to(self.second.weight.dtype))


def with_torchao(mlp):
    torchao = pytest.importorskip("torchao.quantization", exc_type=ImportError)
    torchao.quantize_(mlp.up_proj, torchao.Int8WeightOnlyConfig(set_inductor_config=False))


@pytest.mark.parametrize(
    ("edit", "line"),
    [
        (ReadsItsWeight, "ReadsItsWeight reads its weight itself: blocks.0.mlp.first"),
        (
            lambda mlp: setattr(mlp.up_proj, "weight", mlp.gate_proj.weight),
            "tied to another module's: blocks.0.mlp.gate_proj, blocks.0.mlp.up_proj",
        ),
        (
            lambda mlp: nn.utils.parametrizations.weight_norm(mlp.up_proj) and None,
            "it is a ParametrizedLinear: blocks.0.mlp.up_proj",
        ),
        (
            lambda mlp: setattr(mlp.up_proj, "forward", lambda x: x[..., :40]),
            "replaced on the instance: blocks.0.mlp.up_proj",
        ),
        (with_torchao, "Tensor of torch.float32: blocks.0.mlp.up_proj"),
    ],
)
def test_a_layer_that_cannot_be_int8_stays_and_is_named(edit, line):
    stock, _ = stock_and_copy()
    stock.blocks[0].mlp = edit(stock.blocks[0].mlp) or stock.blocks[0].mlp
    tower = vitops.quantize(copy.deepcopy(stock))
    assert f"{line}\n" in vitops.describe(tower)
    assert relative_error(features(tower), features(stock)) < 0.1


@pytest.mark.parametrize("tool", [pytest.param("trace", marks=needs_torchscript), "vmap"])
def test_other_tracers_and_transforms(towers, tool):
    mlp = towers[1].blocks[0].mlp
    x = torch.randn(2, 5, 48, generator=torch.Generator().manual_seed(0)).to(mlp.up_proj.bias.device)
    if tool == "trace":
        assert torch.equal(torch.jit.trace(mlp, x[:1])(x), mlp(x))
    else:
        with torch.enable_grad():
            torch.testing.assert_close(torch.vmap(mlp)(x), mlp(x))


def test_hooks_stay_and_a_second_call_changes_nothing():
    _, tower = stock_and_copy()
    seen = []
    tower.blocks[0].attn.qkv.register_forward_hook(lambda *_: seen.append(1))
    first = features(vitops.quantize(tower))
    assert torch.equal(features(vitops.quantize(tower)), first)
    assert len(seen) == 2
    with pytest.raises(ValueError, match="already quantised"):
        vitops.quantize(tower, samples=[{}])


def test_nothing_to_quantise():
    with pytest.raises(ValueError, match=r"holds no encoder, .* pass decoders=True"):
        vitops.quantize(make_model().model.language_model)
    with pytest.raises(ValueError, match="not loaded"):
        vitops.quantize(stock_and_copy()[0].to("meta"))
    with pytest.raises(ValueError, match="TransformerEncoderLayer reads its weight itself"):
        vitops.quantize(nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, batch_first=True), 2))


def test_onnx_is_told_why_not(towers, tmp_path):
    pytest.importorskip("onnxscript")
    for each in (
        towers[1],
        torch.export.export(towers[1].blocks[0].mlp, (towers[1].blocks[0].norm1.weight[None].detach(),)),
    ):
        with pytest.raises(ValueError, match="no ONNX form"):
            vitops.export_onnx(each, tmp_path / "tower.onnx")
    assert not list(tmp_path.iterdir())


def kinds_and_weights(model):
    return [
        (type(each), id(each.weight), "forward" in vars(each))
        for each in model.modules()
        if isinstance(each, nn.Linear)
    ]


@pytest.mark.parametrize("change", ["quantize", "dequantize"])
def test_ctrl_c_at_any_line_leaves_the_model_whole(change):
    _, tower = stock_and_copy()
    vitops.patch(vitops.quantize(tower) if change == "dequantize" else tower)
    before, expected, lines = kinds_and_weights(tower), features(tower), 0

    def interrupt(frame, event, _):
        nonlocal lines
        if frame.f_code.co_name != "set_weight":
            return None
        if event == "line" and (lines := lines + 1) == moment:
            raise KeyboardInterrupt
        return interrupt

    for moment in range(1, 11):  # noqa: B007
        lines = 0
        sys.settrace(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                getattr(vitops, change)(tower)
        finally:
            sys.settrace(None)
        assert kinds_and_weights(tower) == before
    assert torch.equal(features(tower), expected)


def test_dequantize_gives_a_plain_model_with_the_rounded_weights(towers):
    stock, tower = towers
    rounded = {name: x.data.clone() for name, x in tower.state_dict().items()}
    assert vitops.dequantize(tower) is tower
    assert b"vitops" not in pickle.dumps(tower)
    assert all(type(x) is nn.Parameter and x.requires_grad for x in tower.parameters())
    stock.load_state_dict(rounded)
    assert torch.equal(features(tower), features(stock))


def test_feature_extractors_trace_it():
    timm, extraction = map(pytest.importorskip, ["timm", "torchvision.models.feature_extraction"])
    model = timm.create_model("vit_tiny_patch16_224", depth=1, embed_dim=32, num_heads=2, img_size=32).eval()
    extractor = extraction.create_feature_extractor(vitops.quantize(model), ["blocks.0.mlp.fc1", "head"])
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(extractor(x)["head"], model(x))
