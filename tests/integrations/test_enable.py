"""`enable` serves the models that other code loads, and leaves no other trace."""

import copy
import gc
import importlib.util
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch

import vitops
from tests.support.encoders import IMAGE, TEXT, features, inputs_for, make_encoder
from tests.support.models import make_model, make_prompt
from tests.support.packs import DEVICE
from tests.support.torchscript import needs_torchscript
from tests.support.towers import make_inputs, make_tower, one_warning, run
from vitops.cli.run import summary
from vitops.integrations import serving
from vitops.integrations.imports import ImportWatch
from vitops.integrations.loading import loaders, quietly
from vitops.integrations.transformers.patch import patching

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PATCHED = "attention patched; not compiled"
TINY_VIT = {"embed_dim": 24, "depth": 2, "patch_size": 4, "img_size": 16}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {
        "vit": make_encoder("vit"),
        "qwen": make_model(),
        "decoder": transformers.GPT2Model(transformers.GPT2Config(**TEXT, bos_token_id=0, eos_token_id=0)),
        "resnet": transformers.ResNetModel(transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
    return folder


@pytest.fixture
def load(saved):
    return lambda name="vit", **options: transformers.AutoModel.from_pretrained(saved / name, **options)


@pytest.fixture(autouse=True)
def entries(monkeypatch):
    """What `vitops run` would print."""
    found = []
    monkeypatch.setattr(quietly, "listeners", [found.append])
    yield found
    vitops.disable()


def attributes_of(model):
    return [(type(each), {name: type(value) for name, value in vars(each).items()}) for each in model.modules()]


def test_from_enable_to_disable(load, entries):
    stock_loader, finders = vars(transformers.PreTrainedModel)["from_pretrained"], list(sys.meta_path)
    stock = load()
    vitops.enable()
    vitops.enable()
    model, info = load(output_loading_info=True)
    vitops.disable()
    vitops.disable()
    assert vars(transformers.PreTrainedModel)["from_pretrained"] is stock_loader
    assert sys.meta_path == finders
    assert [PATCHED in vitops.describe(each) for each in (stock, model, load())] == [False, True, False]
    assert not info["missing_keys"]
    (entry,) = entries
    assert summary.line_for(entry).endswith("vit (ViTModel): blocks 0-2 of layers: attention patched")


def test_the_last_call_decides_whether_to_compile(load):
    vitops.enable()
    vitops.enable(compile=True)
    assert "attention patched; compiles at its first call" in vitops.describe(load())
    vitops.enable()
    assert PATCHED in vitops.describe(load())
    with pytest.raises(TypeError, match="compile must be True or False, got Identity"):
        vitops.enable(torch.nn.Identity())


def test_a_wrapper_of_another_library_stays(load, monkeypatch, entries):
    vitops.enable()
    ours, calls = transformers.PreTrainedModel.from_pretrained.__func__, []
    with monkeypatch.context() as patch:
        theirs = classmethod(lambda *args, **kwargs: calls.append(1) or ours(*args, **kwargs))
        patch.setattr(transformers.PreTrainedModel, "from_pretrained", theirs)
        vitops.disable()
        assert PATCHED not in vitops.describe(load())
        vitops.enable()
        assert PATCHED in vitops.describe(load())
        vitops.disable()
    assert (len(calls), len(entries)) == (2, 1)


def test_timm_under_a_name_that_was_imported_before(entries, monkeypatch):
    create_model = pytest.importorskip("timm").create_model
    vitops.enable()
    assert PATCHED in vitops.describe(create_model("vit_tiny_patch16_224", **TINY_VIT))
    vitops.disable()
    assert PATCHED not in vitops.describe(create_model("vit_tiny_patch16_224", **TINY_VIT))
    assert [summary.line_for(each) for each in entries] == [
        "vit_tiny_patch16_224 (VisionTransformer): blocks 0-1 of blocks: attention patched"
    ]
    assert loaders.why_timm_is_missed() is None
    monkeypatch.delattr("timm.models._factory.model_entrypoint")
    vitops.enable()
    assert "its models run as they are" in loaders.why_timm_is_missed()


@pytest.mark.parametrize("int8", [False, True])
def test_a_decoder_alone_is_served_and_int8_only_if_asked(saved, entries, int8):
    vitops.enable(int8=int8)
    model = transformers.AutoModelForCausalLM.from_pretrained(saved / "decoder")
    assert ("an output head\n  int8: 1 of" in vitops.describe(model)) == int8
    line = summary.line_for(entries[0])
    assert "attention patched" in line
    assert line.endswith("1 linear layers in int8") == int8


def test_a_model_with_nothing_to_serve(load, entries):
    name, cause = "resnet", "no block that attends"
    stock = load(name)
    vitops.enable(compile=True)
    assert attributes_of(load(name)) == attributes_of(stock)
    assert summary.line_for(entries[0]).endswith(f"runs as it is, because {type(stock).__name__} holds {cause}")


def test_a_failure_halfway_is_undone(load, entries, monkeypatch):
    def fail(*args, **kwargs):
        raise KeyError("late")

    stock = load("qwen")
    monkeypatch.setattr(serving.torchao_layers, "speed_up", fail)
    vitops.enable()
    assert attributes_of(load("qwen")) == attributes_of(stock)
    assert summary.line_for(entries[0]).endswith("runs as it is, because patching it failed (KeyError: 'late')")


def test_a_tower_that_degrades_gives_no_warning(load, entries, monkeypatch):
    monkeypatch.setattr(patching, "plan_for", lambda tower: "its formula has changed")
    vitops.enable()
    load("qwen")
    assert summary.line_for(entries[0]).endswith("does not export, because its formula has changed")


def test_what_a_call_finds_goes_to_the_summary_and_no_model_is_kept(load, entries):
    vitops.enable(compile=True)
    model = load().to(DEVICE)
    for module in model.modules():
        module.register_forward_hook(lambda *args: None)
    features(model, inputs_for("vit"))
    parts = weakref.WeakSet(model.modules())
    del model, module
    gc.collect()
    assert not parts
    assert summary.line_for(entries[0]).count("last ran uncompiled, because there are hooks inside it") == 1


def test_a_family_gives_the_same_answers_and_draws_no_random_number(load):
    stock, prompt = load("qwen").to(DEVICE), make_prompt()
    vitops.enable()
    state = torch.get_rng_state()
    model = load("qwen").to(DEVICE)
    assert torch.equal(torch.get_rng_state(), state)
    assert PATCHED in vitops.describe(model)
    torch.testing.assert_close(model(**prompt)[0], stock(**prompt)[0], rtol=1e-4, atol=1e-4)


def test_models_that_are_loaded_inside_another(load, saved, entries):
    beside = []

    class Wrapper(transformers.ViTModel):
        @classmethod
        def get_init_context(cls, *args):
            beside.extend([load(), load()])
            assert PATCHED not in vitops.describe(beside[0])
            return super().get_init_context(*args)

        def eval(self):
            self.inner = beside[0]
            return super().eval()

    vitops.enable()
    model = Wrapper.from_pretrained(saved / "vit")
    assert [vitops.describe(each).count(PATCHED) for each in (model, beside[1])] == [2, 1]
    assert len(entries) == 2


def test_a_load_that_fails_or_waits_holds_up_no_other(load, saved):
    has_started, may_go_on = Event(), Event()

    class Slow(transformers.ViTModel):
        def eval(self):
            has_started.set()
            may_go_on.wait(60)
            return super().eval()

    vitops.enable()
    with pytest.raises(OSError, match="no file named"):
        transformers.ViTModel.from_pretrained(saved, config=transformers.ViTConfig(**IMAGE))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(Slow.from_pretrained, saved / "vit")
        has_started.wait(60)
        description = vitops.describe(load())
        may_go_on.set()
    assert PATCHED in description
    assert PATCHED in vitops.describe(slow.result())


def traced(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.jit.trace(model, inputs_for("vit")["pixel_values"], strict=False, check_trace=False)
    return lambda pixel_values, **_: program(pixel_values)


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(traced, marks=needs_torchscript),
        with_lora,
        copy.deepcopy,
        torch.nn.Module.double,
        lambda model: torch.compile(model, backend="eager"),
    ],
)
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_a_framework_does_next(load, change, compile):
    stock = load().to(DEVICE)
    vitops.enable(compile)
    model = load().to(DEVICE)
    assert "attention patched" in vitops.describe(model)
    torch.testing.assert_close(*(features(change(each), inputs_for("vit")) for each in (model, stock)))


@pytest.mark.parametrize("compile", [False, True])
def test_offloaded_weights(load, tmp_path, compile):
    pytest.importorskip("accelerate")
    stock, pixels = load(), inputs_for("vit")["pixel_values"].cpu()
    vitops.enable(compile)
    model = load(device_map={"": "disk"}, offload_folder=tmp_path)
    assert "attention patched" in vitops.describe(model)
    torch.testing.assert_close(model(pixels)[0], stock(pixels)[0])


def test_a_watched_import_is_as_any_other(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    for _ in range(2):  # Each of them asks the other, as the finder of another library may.
        ImportWatch({"watched": lambda module: seen.append(module.value), "absent": seen.append}).start()
    assert importlib.util.find_spec("absent") is None
    assert importlib.util.find_spec("watched").loader.get_source("watched") == "value = 3"
    assert not seen
    importlib.import_module("watched")
    module = sys.modules.pop("watched")
    assert set(seen) == {3}
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_an_explicit_call_warns_again():
    tower = make_tower()
    quietly.serve(tower, "", compile=False, int8=False)
    with one_warning("it was given precomputed"):
        run(vitops.split(tower, max_patches=1), make_inputs(tower), precomputed=torch.zeros(1))
