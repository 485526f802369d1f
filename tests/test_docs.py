"""The samples in the docs run, and their links lead somewhere."""

import copy
import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import vitops
from tests.support.docs import PAGES, ROOT, blocks, run_samples, samples
from tests.support.models import TINY_CHECKPOINTS, make_model, make_prompt
from tests.support.towers import assert_near
from vitops.cli import make_parser
from vitops.kernels.choice import plugins

OPS_PAGES = ["docs/ops.md", "docs/backends.md", "docs/plugins.md"]
PAGES_WITH_A_TEST_OF_THEIR_OWN = [
    "README.md",  # tests/trained
    *(f"docs/{name}.md" for name in ("compile", "export", "int8", "models", "opcheck")),
    "docs/migrating.md",  # tests/flash/test_migrating.py
    "docs/distributed.md",  # tests/distributed
]
# Shell lines that no test can run, by a part of their text.
OUT_OF_REACH = {
    "pip install": "is run by tests/packaging",
    "make test": "is what runs the tests",
    "flash_attn": "needs a GPU",
    "h100": "needs a GPU",
    "ascend": "needs an NPU",
    "your_script.py": "needs a script, as tests/trained/test_frameworks.py has",
    "vllm serve": "needs a serving engine, as tests/vllm_plugin/test_engine.py has",
}
QUICK = ("vitops info", "--op rotary_qk")
SHELL_LINES = [line for page in PAGES for sample in samples(page, "sh") for line in sample.splitlines()]


def test_every_sample_has_a_test():
    assert {language for page in PAGES for language, _ in blocks(page)} == {"python", "sh", "toml", "text"}
    assert set(filter(samples, PAGES)) == {*OPS_PAGES, *PAGES_WITH_A_TEST_OF_THEIR_OWN}
    assert [page for page in PAGES if samples(page, "toml")] == ["docs/plugins.md"]


@pytest.mark.parametrize("page", OPS_PAGES)
def test_ops_and_backends(page, own_registry):
    torch.manual_seed(0)
    assert run_samples(page)["out"].isfinite().all()


@pytest.fixture
def stock(monkeypatch, tmp_path):
    """A page's models become tiny ones, and this gets a copy of each. tests/trained runs the pages as they stand."""
    transformers, loaded = pytest.importorskip("transformers"), []

    def load(name, **options):
        model = TINY_CHECKPOINTS[name]()
        loaded.append(copy.deepcopy(model))
        return model

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", load)
    processor = mock.Mock(from_pretrained=lambda *args, **options: transformers.BitImageProcessorPil())
    monkeypatch.setattr(transformers, "AutoImageProcessor", processor)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setattr("vitops._internals.torch.inductor", lambda graph, inputs, **_: graph)
    return loaded


def test_compile_page(stock):
    pytest.importorskip("peft")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=False):  # The page sets this.
        found = run_samples("docs/compile.md")
    expected = stock[0].vision_model(found["tiles"]).last_hidden_state
    assert_near([found["features"], found["from_one_graph"]], [expected] * 2, 1e-4)
    assert_near(found["states"], stock[0].text_model(torch.tensor([[1, 2, 3]])).last_hidden_state, 1e-4)
    assert any(each.grad.any() for each in found["tuned"].parameters() if each.requires_grad)


def test_trainer_with_lora_learns_what_stock_does(stock):
    peft = pytest.importorskip("peft")
    from transformers import Trainer, TrainingArguments

    prompt, options = (
        make_prompt(),
        TrainingArguments("out", per_device_train_batch_size=1, remove_unused_columns=False),
    )
    features = []
    for change in (None, vitops.compile, lambda model: model):
        torch.manual_seed(0)
        model = make_model()
        if change:
            tuned = change(peft.get_peft_model(model, peft.LoraConfig(target_modules=["qkv"])))
            dataset = [prompt | {"labels": prompt["input_ids"]}]
            Trainer(tuned, options, train_dataset=dataset, data_collator=lambda batch: batch[0]).train()
            model = tuned.merge_and_unload().eval()
        features.append(model.cpu().model.visual(prompt["pixel_values"], prompt["image_grid_thw"]).pooler_output)
    before, learned, expected = features
    assert (expected - before).norm() > 1e-4 * before.norm()
    assert (learned - expected).norm() < 0.05 * (expected - before).norm()


@torch.no_grad()
def test_int8_page(stock):
    variables, pixels = {}, torch.randn(1, 3, 56, 56)
    for sample, line in zip(samples("docs/int8.md"), ("; compiled", "on the worst of 1 sample"), strict=True):
        exec(sample, variables)
        found, expected = (each(pixels).last_hidden_state for each in (variables["model"], stock[-1]))
        assert 1e-4 < (found - expected).norm() / expected.norm() < 0.04
        assert line in vitops.describe(variables["model"])


@torch.no_grad()
def test_export_page(stock):
    pytest.importorskip("onnxscript")
    found = run_samples("docs/export.md")
    expected = stock[0].vision_model(found["tiles"]).last_hidden_state
    assert_near([found["features"], torch.tensor(found["from_onnx"])], [expected, stock[0].connector(expected)], 1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_the_onnx_example_needs_no_torch(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    import numpy
    import skimage.data
    from PIL import Image
    from transformers import Qwen2VLImageProcessorPil

    monkeypatch.chdir(tmp_path)
    # In transformers 5.17, another processor's limits change the default.
    processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 1280 * 28**2})
    model, photo = make_model(), Image.fromarray(skimage.data.chelsea())
    photo.save("photo.png")
    features = processor(photo, return_tensors="pt")
    expected = model.model.visual(features["pixel_values"], features["image_grid_thw"]).pooler_output
    vitops.export_onnx(model, "tower.onnx")
    without_torch = "import runpy, sys; sys.modules.update(torch=None, vitops=None, transformers=None)"
    script = f"{without_torch}; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    arguments = ROOT / "examples/onnx_photo.py", "tower.onnx", "photo.png", "features.npy"
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert_near(torch.from_numpy(numpy.load("features.npy")), expected, 1e-4)


@torch.no_grad()
def test_models_page(stock, capsys):
    model, pixels = run_samples("docs/models.md")["model"], torch.randn(1, 3, 56, 56)
    shown = samples("docs/models.md", "text")[0].replace("0-11", "0-1").splitlines()
    assert capsys.readouterr().out.splitlines() == shown[::2]  # These layers are too small for another product.
    assert model.config._attn_implementation == "vitops"
    assert_near(model(pixels), stock[0](pixels), 1e-4)


def test_opcheck_page():
    variables = run_samples("docs/opcheck.md")
    variables["test_halve"]()
    variables["halve"].register_fake(torch.empty_like)
    with pytest.raises(AssertionError, match="strides"):
        variables["test_halve"]()


def test_schemas():
    shown = re.split(r"\n(?! )", "".join(samples("docs/ops.md", "text")).strip())
    assert len(shown) == 11
    for schema in shown:
        op = getattr(torch.ops.vitops, schema.partition("(")[0]).default
        assert "vitops::" + " ".join(schema.split()) == str(op._schema)


def test_entry_point(monkeypatch):
    (sample,) = samples("docs/plugins.md", "toml")
    groups = pytest.importorskip("tomllib").loads(sample)["project"]["entry-points"]
    monkeypatch.setattr(plugins, "entry_points", lambda group: [plugins.EntryPoint(*groups[group].popitem(), group)])
    assert [(each.name, each.attr) for each in plugins.installed()] == [("textbook", "register")]


@pytest.mark.parametrize("line", [line for line in SHELL_LINES if re.search(r"\b(vitops|make) ", line.split("#")[0])])
def test_commands_and_targets_exist(line):
    words = shlex.split(line, comments=True)
    if words[0] == "make":
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    else:
        make_parser().parse_args(words[words.index("vitops") + 1 :])


@pytest.mark.parametrize(
    "line",
    [
        line if any(part in line for part in QUICK) else pytest.param(line, marks=pytest.mark.slow)
        for line in SHELL_LINES
    ],
)
def test_shell(line, tmp_path):
    if reason := next((reason for part, reason in OUT_OF_REACH.items() if part in line), None):
        pytest.skip(reason)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    folder = ROOT if line.startswith(("make", "python setup.py")) else tmp_path
    # A bare checkout has no `vitops` program.
    script = f'vitops() {{ python -m vitops "$@"; }}; {line}'
    assert subprocess.check_output(["bash", "-c", script], cwd=folder, env=environment)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
