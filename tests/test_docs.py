"""The samples in the docs run, and their links lead somewhere."""

import functools
import re

import pytest
import torch

import vitops
from tests.support.docs import ROOT, run_samples
from tests.support.models import make_model, make_prompt


@pytest.mark.parametrize("page", ["docs/ops.md", "docs/backends.md", "docs/plugins.md"])
def test_ops_and_backends(page, own_registry):
    torch.manual_seed(0)
    assert run_samples(page)["out"].isfinite().all()


@pytest.mark.parametrize("page", ["README.md", "docs/compile.md"])
@torch.no_grad()
def test_models(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    model, prompt = make_model(), make_prompt()
    monkeypatch.setattr(type(model), "from_pretrained", lambda name: model)
    pixels, grid_thw = prompt["pixel_values"], prompt["image_grid_thw"]
    expected = model.model.visual(pixels, grid_thw).pooler_output
    given = {"torch": torch, "vitops": vitops, "model": model, "prompt": prompt, "pixels": pixels, "grid_thw": grid_thw}
    tower = run_samples(page, **given)["tower"]
    torch.testing.assert_close(tower(pixels, grid_thw).pooler_output, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
