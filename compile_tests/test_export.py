"""`vitops.export`, through a file and into a new process."""

import pytest
import torch

import vitops
from tests.support.fresh import output_of
from tests.support.towers import (
    GRIDS,
    WHOLE_NAMES,
    assert_near,
    every_family,
    layout_of,
    make_inputs,
    make_tower,
    run,
    stock_and_copy,
)
from vitops.integrations.transformers.layouts.grid import Grid
from vitops.integrations.transformers.layouts.tiles import Tiles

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
        for each, output in zip(inputs, outputs, strict=True):
            assert type(output) is dict
            if each[0].numel():
                keywords = dict(zip(layout_of(stock).names, each[1:], strict=True))
                assert_near(output, dict(stock(each[0], **keywords)))
            else:
                assert output["last_hidden_state"].numel() == 0


def all_inputs(tower):
    if type(layout_of(tower)) is Tiles:  # a tile has at least two patches a side
        return [inputs for inputs in (make_inputs(tower, grid) for grid in GRIDS) if min(inputs[1].shape[1:]) > 1]
    return [make_inputs(tower, grid) for grid in [[]] * isinstance(layout_of(tower), Grid) + GRIDS]


@pytest.mark.parametrize("name", every_family(WHOLE_NAMES, quick=["qwen2_5_vl", "idefics3"]))
def test_saved_program_takes_any_grid(name, tmp_path):
    stock, tower = stock_and_copy(name)
    torch.export.save(vitops.export(tower), tmp_path / "tower.pt2")
    inputs = all_inputs(stock)
    torch.save(inputs, tmp_path / "inputs.pt")
    output_of(LOAD_AND_RUN, tmp_path)
    check_outputs(stock, inputs, torch.load(tmp_path / "outputs.pt"))


@pytest.mark.parametrize("name", every_family(WHOLE_NAMES, quick=[]))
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


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
@torch.no_grad()
def test_a_bfloat16_tower_takes_the_processors_float32_pixels(name, tmp_path):
    tower = make_tower(name).bfloat16()
    torch.export.save(vitops.export(tower), tmp_path / "tower.pt2")
    program, (pixels, second) = torch.export.load(tmp_path / "tower.pt2").module(), make_inputs(tower)
    for each in (pixels.float(), pixels):
        assert_near(program(each, second), dict(run(tower, (pixels, second))), tolerance=2**-6)


class GivesItsOwn(torch.nn.Module):
    def __init__(self, tower, name):
        super().__init__()
        self.tower, self.name = tower, name

    def forward(self, pixels, grid_thw, own):
        return self.tower(pixels, grid_thw=grid_thw, **{self.name: own}).last_hidden_state


@pytest.mark.parametrize(
    ("name", "keyword", "strict"),
    [
        ("qwen2_5_vl", "position_ids", True),
        ("qwen2_5_vl", "cu_seqlens", False),
        ("glm4v", "position_ids", False),
        ("glm4v", "cu_seqlens", True),
    ],
)
def test_a_module_that_passes_its_own_bookkeeping(name, keyword, strict):
    stock, tower = stock_and_copy(name)
    pixels, grid_thw = make_inputs(stock)
    own = {
        "position_ids": torch.arange(2 * len(pixels)).view(-1, 2) % 5,
        "cu_seqlens": torch.tensor([0, 20, len(pixels)], dtype=torch.int32),
    }[keyword].to(pixels.device)
    program = torch.export.export(GivesItsOwn(vitops.patch(tower), keyword), (pixels, grid_thw, own), strict=strict)
    expected = GivesItsOwn(stock, keyword)(pixels, grid_thw, own)
    assert not torch.allclose(expected, stock(pixels, grid_thw).last_hidden_state, atol=0.01)
    assert_near(program.module()(pixels, grid_thw, own), expected)


def test_a_hook_sees_no_rows_but_the_callers():
    stock, tower = stock_and_copy()
    for each in (stock, tower):
        each.blocks[0].mlp.register_forward_hook(lambda module, args, output: output - output.mean(0))
    program = vitops.export(tower).module()
    for grid in (GRIDS[0], GRIDS[5]):
        assert_near(program(*make_inputs(stock, grid)), dict(run(stock, make_inputs(stock, grid))))


def test_a_tower_with_another_forward_is_refused():
    tower = make_tower()
    tower.__class__ = type("Flipped", (type(tower),), {"forward": lambda self, *args, **kwargs: None})
    with pytest.raises(ValueError, match=r"Flipped\.forward is not transformers' own"):
        vitops.export(tower)
    assert "not patched" in vitops.describe(tower)


def test_two_towers_are_ambiguous():
    with pytest.raises(ValueError, match="holds 2 towers"):
        vitops.export(torch.nn.ModuleList([make_tower(), make_tower()]))


def test_a_tower_after_quantize_dynamic_is_refused_in_one_line():
    tower = pytest.importorskip("torch.ao.quantization").quantize_dynamic(make_tower().cpu())
    with pytest.raises(ValueError, match=r"^vitops cannot export .* because quantize_dynamic .*blocks\.0\.attn\.qkv$"):
        vitops.export(tower)
