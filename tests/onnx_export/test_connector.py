"""`connector=True` gives the features that the language model takes."""

import copy
import functools

import pytest
import torch

import vitops
from tests.support.models import make_model
from tests.support.runtimes import RUNTIMES, image_features, onnx_runtime
from tests.support.towers import assert_near, make_inputs, make_tower
from vitops.integrations.transformers import miniature

transformers = pytest.importorskip("transformers")

SCALES = {"Idefics3": 2, "SmolVLM": 3}
NAMES = ["Idefics3", pytest.param("SmolVLM", marks=pytest.mark.slow)]


def make_whole(name="Idefics3"):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        vision_config=sizes | {"hidden_size": 48, "patch_size": 4, "image_size": 24},
        text_config=sizes | {"model_type": "llama", "vocab_size": 64, "pad_token_id": 0},
        scale_factor=SCALES[name],
        pad_token_id=0,
    )
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config).eval()
    miniature.randomise(model)
    return model


@pytest.fixture(scope="module")
def connected(tmp_path_factory):
    @functools.cache
    def export(name):
        path, model = tmp_path_factory.mktemp(name) / "tower.onnx", make_whole(name).train()
        vitops.export_onnx(model, path, connector=True)
        assert all(each.training for each in model.modules())
        return path

    return export


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", NAMES)
def test_the_features_are_stocks(name, runtime, connected):
    stock, model, scale = make_whole(name), runtime(connected(name)), SCALES[name]
    for count, side in ((1, 6), (2, 6), (5, 6), (17, 6), (1, scale), (3, scale), (2, 4 * scale)):
        inputs = make_inputs(stock.model.vision_model, [(1, side, side), (count - 1, side - 1, 2)])
        assert_near(model(*inputs), image_features(stock, *inputs), 1e-4)
    for rows, columns in ((2 * scale, 3 * scale), (2 * scale + 1,) * 2):
        with pytest.raises(Exception, match=f"square tiles, with a multiple of {scale} patches"):
            model(*make_inputs(stock.model.vision_model, [(1, rows, columns)]))


def test_the_file_can_be_quantised(connected, tmp_path, monkeypatch):
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic

    pytest.importorskip("onnxruntime", "1.24")  # Up to 1.23, its shape inference ignores a Shape node's range.
    monkeypatch.chdir(tmp_path)
    quant_pre_process(connected("Idefics3"), "prepared.onnx")
    quantize_dynamic("prepared.onnx", "int8.onnx")
    stock = make_whole()
    inputs = make_inputs(stock.model.vision_model, [(3, 6, 6)])
    found, right = onnx_runtime("int8.onnx")(*inputs)["pooler_output"], image_features(stock, *inputs)["pooler_output"]
    assert (found - right).norm() <= 0.15 * right.norm()


@pytest.mark.slow
def test_without_it_the_file_is_the_towers(tmp_path):
    model = make_whole()
    vitops.export_onnx(copy.deepcopy(model.model.vision_model), tmp_path / "tower.onnx")
    vitops.export_onnx(model, tmp_path / "whole.onnx")
    assert (tmp_path / "whole.onnx").read_bytes() == (tmp_path / "tower.onnx").read_bytes()
    inputs = make_inputs(model.model.vision_model)
    assert list(onnx_runtime(tmp_path / "whole.onnx")(*inputs)) == ["last_hidden_state"]


def test_refusals(tmp_path):
    hooked, halved, other = make_whole(), make_whole(), make_whole()
    hooked.model.connector.register_forward_hook(lambda *_: None)
    halved.model.connector.half()
    other.model.connector = torch.nn.Linear(48, 32)
    for model, cause in (
        (make_tower("idefics3"), "Idefics3VisionTransformer holds no connector"),
        (make_model(), "needs a whole Idefics3 or SmolVLM model"),
        (other, "holds no connector of theirs"),
        (hooked, "hooks or code of your own"),
        (halved, r"in the tower's torch\.float32, got \['torch\.float16'\]"),
    ):
        with pytest.raises(ValueError, match=cause):
            vitops.export_onnx(model, tmp_path / "a.onnx", connector=True)
        assert "not patched" in vitops.describe(model)
    with pytest.raises(ValueError, match="got an ExportedProgram"):
        vitops.export_onnx(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), tmp_path / "a.onnx", connector=True)
    with pytest.raises(TypeError, match="connector must be True or False, got Linear"):
        vitops.export_onnx(other, tmp_path / "a.onnx", connector=other.model.connector)
    assert not list(tmp_path.iterdir())
