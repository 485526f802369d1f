"""`vitops.export`, through a file and into a new process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vitops
from tests.support.towers import GRIDS, assert_near, every_family, make_inputs, make_tower, run, stock_and_copy

LOAD_AND_RUN = """
import sys
import torch
import vitops

folder = sys.argv[1]
program = torch.export.load(f"{folder}/tower.pt2").module()
with torch.no_grad():
    torch.save([program(*inputs) for inputs in torch.load(f"{folder}/inputs.pt")], f"{folder}/outputs.pt")
assert "transformers" not in sys.modules
"""


def check_outputs(stock, inputs, outputs):
    with torch.no_grad():
        for each, output in zip(inputs[1:], outputs[1:], strict=True):
            assert type(output) is dict
            assert_near(output, dict(run(stock, each)))
    assert outputs[0]["last_hidden_state"].numel() == 0


def all_inputs(tower):
    return [make_inputs(tower, grid) for grid in [[], *GRIDS]]


@pytest.mark.parametrize("name", every_family())
def test_saved_program_takes_any_grid(name, tmp_path):
    stock, tower = stock_and_copy(name)
    torch.export.save(vitops.export(tower), tmp_path / "tower.pt2")
    inputs = all_inputs(stock)
    torch.save(inputs, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, tmp_path], check=True, cwd=Path(__file__).parents[1])
    check_outputs(stock, inputs, torch.load(tmp_path / "outputs.pt"))


@pytest.mark.parametrize("name", every_family())
def test_aot_inductor_package(name, tmp_path):
    stock, tower = stock_and_copy(name)
    path = torch._inductor.aoti_compile_and_package(vitops.export(tower), package_path=str(tmp_path / "tower.pt2"))
    package = torch._inductor.aoti_load_package(path)
    inputs = all_inputs(stock)
    check_outputs(stock, inputs, [package(*each) for each in inputs])


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU a bad grid is a device-side assertion")
def test_bad_grids():
    tower = make_tower()
    program = vitops.export(vitops.compile(tower)).module()
    pixels, _ = make_inputs(tower)
    for grid, patches in (([[1, 4, 4]], 20), ([[1, 0, 4]], 20), ([[1, 3, 3]], 9), ([[10**4] * 3], 16)):
        with pytest.raises(ValueError, match="grid_thw"):
            program(pixels[:patches], torch.tensor(grid))


def test_two_towers_are_ambiguous():
    with pytest.raises(ValueError, match="holds 2 towers"):
        vitops.export(torch.nn.ModuleList([make_tower(), make_tower()]))
