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
from tests.support.models import make_model, make_prompt
from tests.support.towers import assert_near
from vitops.cli import make_parser
from vitops.kernels.choice import plugins

OPS_PAGES = ["docs/ops.md", "docs/backends.md", "docs/plugins.md"]
PAGES_WITH_A_TEST_OF_THEIR_OWN = [
    "README.md",  # tests/trained
    *(f"docs/{name}.md" for name in ("compile", "export", "int8", "models", "opcheck")),
    "docs/migrating.md",  # tests/flash/test_migrating.py
    "docs/distributed.md",  # tests/distributed
    "docs/vllm.md",  # tests/vllm_plugin
]
# Shell lines that no test can run, by a part of their text.
OUT_OF_REACH = {
    "make test": "is what runs the tests",
    "flash_attn": "needs a GPU",
    "h100": "needs a GPU",
    "ascend": "needs an NPU",
    "vllm serve": "needs a serving engine and a checkpoint",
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
def given(monkeypatch, tmp_path):
    """The variables that the pages on models take, and the stock tower's features as `expected`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setattr("vitops._internals.torch.inductor", lambda graph, inputs, **_: graph)
    model, prompt = make_model(), make_prompt()
    pixels, grid_thw = prompt["pixel_values"], prompt["image_grid_thw"]
    expected = model.model.visual(pixels, grid_thw).pooler_output.detach()
    inputs = {"prompt": prompt, "pixels": pixels, "grid_thw": grid_thw}
    return {"torch": torch, "vitops": vitops, "model": model, "expected": expected, **inputs}


def run_sample(marker, variables):
    (sample,) = [each for each in samples("docs/compile.md") if marker in each]
    exec(sample, variables)
    return variables


def features_of(given):
    return given["model"].model.visual(given["pixels"], given["grid_thw"]).pooler_output


@torch.no_grad()
def test_compile_page(given):
    assert len(samples("docs/compile.md")) == 4  # The other one is below.
    tokens = given["model"].generate(**given["prompt"], max_new_tokens=4)
    assert torch.equal(run_sample("generate", given)["tokens"], tokens)
    states = given["model"].model.language_model(given["prompt"]["input_ids"]).last_hidden_state
    torch.testing.assert_close(run_sample('backend="vitops"', given)["states"], states)
    torch.testing.assert_close(run_sample("fullgraph", given)["features"], given["expected"], rtol=1e-4, atol=1e-4)


def test_lora_recipe(given):
    pytest.importorskip("peft")
    given["dataset"] = [given["prompt"] | {"labels": given["prompt"]["input_ids"]}]
    stock = given | {"model": copy.deepcopy(given["model"]), "vitops": mock.Mock(compile=lambda model: model)}
    for variables in (stock, given):
        torch.manual_seed(0)
        run_sample("Trainer", variables)
    learned, expected = (features_of(each) - given["expected"] for each in (given, stock))
    assert expected.norm() > 1e-4 * given["expected"].norm()
    assert (learned - expected).norm() < 0.05 * expected.norm()


@torch.no_grad()
def test_int8_page(given):
    for sample, line in zip(samples("docs/int8.md"), ("; compiled", "on the worst of 1 sample"), strict=True):
        variables = given | {"model": copy.deepcopy(given["model"])}
        exec(sample, variables)
        assert 1e-4 < (features_of(variables) - given["expected"]).norm() / given["expected"].norm() < 0.04
        assert line in vitops.describe(variables["model"])


@torch.no_grad()
def test_export_page_and_its_example(given):
    """One test, so that the model is exported once."""
    pytest.importorskip("onnxscript")
    stock = copy.deepcopy(given["model"].model.visual)
    variables = run_samples("docs/export.md", **given)
    for features in (variables["features"], torch.from_numpy(variables["from_onnx"])):
        torch.testing.assert_close(features, given["expected"], rtol=1e-4, atol=1e-4)
    assert_the_example_needs_no_torch(stock)


def assert_the_example_needs_no_torch(stock):
    import numpy
    import skimage.data
    from PIL import Image
    from transformers import Qwen2VLImageProcessorPil

    # In transformers 5.17, another processor's limits change the default.
    processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 1280 * 28**2})
    photo = Image.fromarray(skimage.data.chelsea())
    photo.save("photo.png")
    features = processor(photo, return_tensors="pt")
    expected = stock(features["pixel_values"], features["image_grid_thw"]).pooler_output
    without_torch = "import runpy, sys; sys.modules.update(torch=None, vitops=None, transformers=None)"
    script = f"{without_torch}; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    arguments = ROOT / "examples/onnx_photo.py", "tower.onnx", "photo.png", "features.npy"
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert_near(torch.from_numpy(numpy.load("features.npy")), expected, 1e-4)


@torch.no_grad()
def test_models_page(given):
    run_samples("docs/models.md", **given)
    assert vitops.explain(features_of, given).backend
    torch.testing.assert_close(features_of(given), given["expected"], rtol=1e-4, atol=1e-4)


def test_opcheck_page():
    variables = run_samples("docs/opcheck.md")
    variables["test_halve"]()
    variables["halve"].register_fake(torch.empty_like)
    with pytest.raises(AssertionError, match="strides"):
        variables["test_halve"]()


def test_schemas():
    shown = re.split(r"\n(?! )", "".join(samples("docs/ops.md", "text")).strip())
    assert len(shown) == 6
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
