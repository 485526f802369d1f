"""`save_pretrained` and `from_pretrained` of int8 models, and the files that releases have stored."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vitops
from tests.support.any_model import model_and_inputs, outputs_of
from tests.support.models import make_model
from vitops.cli.bench.race import relative_error

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors")

STORED = Path(__file__).with_name("stored")
PIXELS = torch.arange(2 * 3 * 16 * 16.0).sin().view(2, 3, 16, 16)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def vit(width=128):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=16, patch_size=4)).eval()


def load(folder, **options):
    return transformers.AutoModelForImageClassification.from_pretrained(folder, **options)


@pytest.fixture
def saved(tmp_path):
    vitops.quantize(vit(32)).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("max_shard_size", ["1GB", "100KB"])
def test_it_is_small_and_gives_the_same_bits(tmp_path, dtype, max_shard_size):
    model = vit().to(dtype)
    float_bytes, config = sum(x.nbytes for x in model.parameters()), model.config.to_dict()
    vitops.quantize(model).save_pretrained(tmp_path / "a", max_shard_size=max_shard_size)
    assert sum(each.stat().st_size for each in (tmp_path / "a").iterdir()) < 1.25 * float_bytes / dtype.itemsize
    assert model.config.to_dict().keys() == config.keys()
    load(tmp_path / "a").save_pretrained(tmp_path / "b")
    loaded = load(tmp_path / "b")
    assert torch.equal(loaded(PIXELS).logits, model(PIXELS).logits)
    assert loaded.config._attn_implementation == "sdpa"
    assert torch.equal(loaded.double()(PIXELS).logits, model.double()(PIXELS).logits)
    vitops.dequantize(loaded).save_pretrained(tmp_path / "c")
    assert "vitops" not in (tmp_path / "c/config.json").read_text()


@pytest.mark.parametrize("name", ["CLIPModel", "T5ForConditionalGeneration", "WhisperForConditionalGeneration"])
def test_other_models_with_their_decoders_and_tied_heads(tmp_path, name):
    model, inputs = model_and_inputs(getattr(transformers, name))
    vitops.quantize(model, decoders=True).save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert all(map(torch.equal, outputs_of(loaded.to(model.device), inputs), outputs_of(model, inputs)))


def test_a_model_whose_tower_alone_was_handed_to_quantize(tmp_path):
    model = make_model()
    vitops.quantize(model.model.visual)
    model.save_pretrained(tmp_path)
    assert vitops.describe(type(model).from_pretrained(tmp_path)) == vitops.describe(model)


def test_a_budget_and_its_error_are_kept_by_any_class(tmp_path):
    model = vitops.quantize(vit(32), samples=[{"pixel_values": PIXELS}], max_error=0.001)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["format"] == 1
    assert 0 < len(config["float_layers"]) < 12
    assert all(type(model.get_submodule(each)) is torch.nn.Linear for each in config["float_layers"])
    assert vitops.describe(load(tmp_path)) == vitops.describe(model)
    base = transformers.AutoModel.from_pretrained(tmp_path, add_pooling_layer=False)
    assert torch.equal(base(PIXELS)[0], model.vit(PIXELS)[0])
    assert vitops.describe(base) == vitops.describe(model.vit)


def test_loading_makes_no_float_copy(saved, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees its own thread alone.
    made = set()

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if type(out) is torch.Tensor and not out.is_meta:
                made.add((out.dtype, *out.shape))
            return out

    with Sizes():
        load(saved)
    assert (torch.int8, 128, 32) in made
    assert (torch.float32, 128, 32) not in made


def edit_config(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= fields
    (folder / "config.json").write_text(json.dumps(config))


def drop(folder, name):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        kept = {key: file.get_tensor(key).clone() for key in set(file.keys()) - {name}}, file.metadata()
    safetensors.torch.save_file(kept[0], folder / "model.safetensors", kept[1])


def flip_a_bit(folder, place):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[place] ^= 1
    (folder / "model.safetensors").write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_config(folder, format=2), "format 2, and this vitops reads 1: upgrade vitops"),
        (lambda folder: drop(folder, "classifier.weight"), "lack classifier.weight"),
        (lambda folder: flip_a_bit(folder, -100), "is damaged"),
        (lambda folder: flip_a_bit(folder, -30000), "is damaged"),
    ],
)
def test_a_damaged_or_newer_file_raises(saved, damage, message):
    damage(saved)
    with pytest.raises(ValueError, match=message):
        load(saved)


def test_one_tower_of_a_checkpoint(tmp_path):
    model, inputs = model_and_inputs(transformers.CLIPModel)
    vitops.quantize(model.cpu()).save_pretrained(tmp_path)
    tower, pixels = transformers.CLIPVisionModel.from_pretrained(tmp_path), inputs["pixel_values"].cpu()
    assert torch.equal(tower(pixels)[0], model.vision_model(pixels)[0])


def test_trainer_can_read_the_file_itself(saved):
    model = vitops.quantize(vit(32).apply(lambda each: getattr(each, "reset_parameters", int)()))
    model.load_state_dict(safetensors.torch.load_file(saved / "model.safetensors"))
    assert torch.equal(model(PIXELS).logits, load(saved)(PIXELS).logits)


def test_a_config_of_other_sizes_never_loads_unnoticed(saved):
    with pytest.raises(ValueError, match="does not fit"):
        load(saved, intermediate_size=64, ignore_mismatched_sizes=True)
    with pytest.raises((ValueError, RuntimeError), match=r"does not fit|mismatch"):
        load(saved, num_labels=5)


def test_a_float_variant_beside_it_still_loads(tmp_path):
    (model := vit(32)).save_pretrained(tmp_path)
    expected = model(PIXELS).logits
    vitops.quantize(model).save_pretrained(tmp_path, variant="int8")
    assert torch.equal(load(tmp_path).forward(PIXELS).logits, expected)
    assert torch.equal(load(tmp_path, variant="int8")(PIXELS).logits, model(PIXELS).logits)


def test_offloading_is_refused(saved, tmp_path):
    with pytest.raises(ValueError, match="cannot be offloaded"):
        load(saved, device_map={"vit": "disk", "classifier": "cpu"}, offload_folder=tmp_path / "disk")


def test_a_process_without_vitops_gets_an_error_until_it_imports_it(saved):
    program = f"""
import pytest, transformers
load = lambda **options: transformers.AutoModel.from_pretrained({str(saved)!r}, **options)
with pytest.raises(ValueError, match="import vitops first"):
    load(ignore_mismatched_sizes=True)
with pytest.raises(RuntimeError, match="mismatch"):
    load(attn_implementation="sdpa")
import vitops
assert "12 of the blocks' 12" in vitops.describe(load())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["pickle_0.1.pt", "pickle_format_1.pt"])
def test_stored_pickles(name):
    stored = torch.load(STORED / name, weights_only=False)
    torch.testing.assert_close(
        stored["model"](stored["x"]), stored["out"], rtol=0, atol=2e-3 * stored["out"].abs().max()
    )
    assert [type(x).__name__ for x in stored["model"].state_dict().values()][:2] == ["Int8Weight", "Tensor"]


def test_stored_checkpoints():
    """The first holds the floats that an int8 model of vitops 0.1 saved, and the second the same model in int8."""
    floats, int8 = (transformers.ViTModel.from_pretrained(STORED / name) for name in ("floats", "format_1"))
    assert "int8" not in vitops.describe(floats)
    assert "6 of the blocks' 6" in vitops.describe(int8)
    assert 0 < relative_error(*(each(PIXELS[..., :4, :4])[0] for each in (int8, floats))) < 0.01
