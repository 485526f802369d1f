"""The samples in the docs run, and their links lead somewhere."""

import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vitops
from tests.support.docs import PAGES, ROOT, blocks, run_samples, samples
from tests.support.models import make_model, make_prompt
from vitops.cli import make_parser
from vitops.kernels.choice import plugins

OPS_PAGES = ["docs/ops.md", "docs/backends.md", "docs/plugins.md"]
MODEL_PAGES = ["README.md", "docs/compile.md"]
PAGES_WITH_A_TEST_OF_THEIR_OWN = [
    "docs/opcheck.md",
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
    assert set(filter(samples, PAGES)) == {*OPS_PAGES, *MODEL_PAGES, *PAGES_WITH_A_TEST_OF_THEIR_OWN}
    assert [page for page in PAGES if samples(page, "toml")] == ["docs/plugins.md"]


@pytest.mark.parametrize("page", OPS_PAGES)
def test_ops_and_backends(page, own_registry):
    torch.manual_seed(0)
    assert run_samples(page)["out"].isfinite().all()


@pytest.mark.parametrize("page", MODEL_PAGES)
@torch.no_grad()
def test_models(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    model, prompt = make_model(), make_prompt()
    monkeypatch.setattr(type(model), "from_pretrained", lambda name: model)
    pixels, grid_thw = prompt["pixel_values"], prompt["image_grid_thw"]
    expected = model.model.visual(pixels, grid_thw).pooler_output
    given = {"torch": torch, "vitops": vitops, "model": model, "prompt": prompt, "pixels": pixels, "grid_thw": grid_thw}
    tower = run_samples(page, **({} if page == "README.md" else given))["tower"]
    torch.testing.assert_close(tower(pixels, grid_thw).pooler_output, expected, rtol=1e-4, atol=1e-4)


def test_opcheck_page():
    variables = run_samples("docs/opcheck.md")
    variables["test_halve"]()
    variables["halve"].register_fake(torch.empty_like)
    with pytest.raises(AssertionError, match="strides"):
        variables["test_halve"]()


def test_schemas():
    shown = re.split(r"\n(?! )", "".join(samples("docs/ops.md", "text")).strip())
    assert len(shown) == 4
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
