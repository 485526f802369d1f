import re
from pathlib import Path

import pytest
import torch

import vitops
from tests.support.towers import (
    FAMILY_NAMES,
    GRID_NAMES,
    GRIDS,
    WHOLE_NAMES,
    assert_near,
    gradients,
    layout_of,
    make_inputs,
    run,
    stock_and_copy,
)
from vitops.integrations.transformers.families import FAMILIES


@pytest.fixture(params=FAMILY_NAMES)
def pair(request):
    stock, patched = stock_and_copy(request.param)
    return stock, vitops.patch(patched)


def test_outputs_and_gradients_match_stock(pair):
    stock, patched = pair
    for grid in GRIDS:
        inputs = make_inputs(stock, grid)
        with torch.no_grad():
            assert_near(run(patched, inputs, output_hidden_states=True), run(stock, inputs, output_hidden_states=True))
    inputs = make_inputs(stock)
    assert_near(run(patched, inputs), run(stock, inputs))
    assert_near(gradients(patched, inputs), gradients(stock, inputs))


@pytest.mark.parametrize("name", GRID_NAMES)
def test_no_images(name):
    stock, patched = stock_and_copy(name)
    vitops.patch(patched)
    outputs = run(patched, make_inputs(stock, []))
    assert list(outputs) == list(run(stock, make_inputs(stock)))
    assert outputs.last_hidden_state.numel() == 0
    # A rank with no image must still take part in the backward pass.
    outputs.last_hidden_state.sum().backward()
    assert all((each.grad == 0).all() for name, each in patched.named_parameters() if "attn" in name)


@pytest.mark.parametrize(
    ("grid", "patches", "cause"),
    [
        ([[1, 4, 4]], 20, "add up to the 20 patches given, got 16"),
        ([[1, 4, 4]], 18, "add up to the 18 patches given, got 16"),
        ([[1, 4, 4]], 0, "add up to the 0 patches given, got 16"),
        ([[10**4, 10**4, 10**4]], 16, "got 1000000000000"),
        ([[1, 4, 4], [0, 2, 2]], 16, r"positive sizes, got \[0, 2, 2\] in row 1"),
        ([[1, -4, -4]], 16, "positive sizes"),
        ([[1, 3, 4]], 12, "multiples of the merge size, 2"),
        ([[1, 3, 3]], 9, "multiples of the merge size, 2"),
    ],
)
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "qwen2_5_vl"])
def test_bad_grid(name, grid, patches, cause):
    tower = vitops.patch(stock_and_copy(name)[1])
    pixels, _ = make_inputs(tower)
    with pytest.raises(ValueError, match=f"grid_thw.*{cause}"):
        tower(pixels[:patches], torch.tensor(grid))


def test_a_grid_that_is_not_a_tensor():
    tower = vitops.patch(stock_and_copy()[1])
    pixels, grid_thw = make_inputs(tower)
    with pytest.raises(TypeError, match=r"grid_thw must be a tensor of shape \[images, 3\], got list"):
        tower(pixels, grid_thw.tolist())


def test_only_a_layout_names_the_grid():
    package = Path(vitops.__file__).parent
    naming = {path.relative_to(package).as_posix() for path in package.rglob("*.py") if "grid_thw" in path.read_text()}
    grid_ops, signatures = {"meta/grid.py", "ops/grid.py"}, {"integrations/api.py"}
    assert {path for path in naming if "/layouts/" not in path} == grid_ops | signatures


def test_the_docs_say_how_far_every_family_goes():
    """The tests of compiling and exporting go by the same field."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    table = page.partition("## Families")[2].partition("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| `")]
    listed = [(name, reach) for names, _, reach in rows for name in re.findall(r"`(\w+)`", names)]
    causes = [(family.name, family.layout.why_not_whole) for family in FAMILIES]
    assert sorted(listed) == sorted((name, f"no: {cause}" if cause else "yes") for name, cause in causes)


@pytest.mark.parametrize("name", [name for name in FAMILY_NAMES if name not in WHOLE_NAMES])
def test_export_gives_the_reason_why_not(name):
    tower = stock_and_copy(name)[1]
    with pytest.raises(ValueError, match=f"because {layout_of(tower).why_not_whole}"):
        vitops.export(tower)
