import pytest
import torch

import vitops
from tests.support.docs import ROOT
from tests.support.runtimes import RUNTIMES, onnx_runtime, stock_outputs
from tests.support.towers import (
    GRIDS,
    WHOLE_NAMES,
    assert_near,
    every_family,
    make_inputs,
    make_tower,
    stock_and_copy,
)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", every_family(WHOLE_NAMES, quick=["qwen2_5_vl", "idefics3"]))
def test_one_file_takes_any_size(name, runtime, exported):
    stock, model = make_tower(name), runtime(exported(name))
    for grid in [*GRIDS, [(1, 13, 12), (2, 1, 2)], [(1, 6, 6), *[(1, 5, 2)] * 16]]:
        inputs = make_inputs(stock, grid)
        assert_near(model(*inputs), stock_outputs(stock, inputs), 1e-4)


@pytest.mark.parametrize("name", every_family(WHOLE_NAMES, quick=[]))
def test_float16(name, exported):
    exact, stock, model = make_tower(name), make_tower(name).half(), onnx_runtime(exported(name, torch.float16))
    for grid in (GRIDS[2], GRIDS[5]):
        inputs = make_inputs(stock, grid)
        found, theirs = model(*inputs), stock_outputs(stock, inputs)
        for key, right in stock_outputs(exact, make_inputs(exact, grid)).items():
            assert found[key].dtype == torch.float16
            assert (found[key] - right).norm() <= 2 * (theirs[key] - right).norm()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "side"), [("minicpmv4_6", 70), ("smolvlm", 27)])
def test_patches_on_the_boundaries_of_a_real_position_table(name, side, tmp_path):
    stock, tower = stock_and_copy(name, image_size=14 * side, patch_size=14)
    vitops.export_onnx(tower, tmp_path / "tower.onnx")
    model = onnx_runtime(tmp_path / "tower.onnx")
    for rows in range(2, 36):
        inputs = make_inputs(stock, [(1, rows, 2)])
        assert_near(model(*inputs), stock_outputs(stock, inputs), 1e-4)


def test_the_file_holds_standard_ops_and_nothing_of_this_computer(exported):
    import onnx

    path = exported("qwen2_5_vl")
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert [each.domain for each in model.opset_import] == [""]
    assert not model.functions
    assert [each.name for each in model.graph.input] == ["pixel_values", "grid_thw"]
    assert str(ROOT).encode() not in path.read_bytes()
    assert [each.name for each in path.parent.iterdir()] == ["tower.onnx"]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_grid_that_disagrees_fails_the_run(runtime, exported):
    model, (pixels, _) = runtime(exported("qwen2_5_vl")), make_inputs(make_tower())
    for grid, patches in (
        ([[1, 4, 4]], 20),
        ([[1, 4, 4]], 18),
        ([[1, 4, 6]], 16),
        ([[1, 4, 4], [0, 2, 2]], 16),
        ([[1, -4, -4]], 16),
        ([[1, 3, 4]], 12),
        ([[2**30 + 1, 2, 2]], 4),
        ([[2**62 + 1, 2, 2]], 4),
    ):
        with pytest.raises(Exception, match="the grid must be positive"):
            model(pixels[:patches], torch.tensor(grid))
    assert model(pixels[:16], torch.tensor([[1, 4, 4]]))["pooler_output"].shape == (4, 32)


def test_a_wrong_file_leaves_the_older_one(tmp_path, monkeypatch):
    from vitops.integrations.onnx import lowering

    path = tmp_path / "tower.onnx"
    path.write_text("older")
    monkeypatch.setattr(lowering, "_rotary", lambda x, *tables: x)
    with pytest.raises(RuntimeError, match="was not saved, because its output last_hidden_state differs"):
        vitops.export_onnx(make_tower("qwen2_vl", depth=1), path)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"tower.onnx": "older"}


def test_refusals(tmp_path):
    for tower, path, cause in (
        (make_tower().bfloat16(), tmp_path / "a.onnx", r"call \.float\(\) or \.half\(\)"),
        (make_tower("pixtral"), tmp_path / "a.onnx", "because it crops each image"),
        (make_tower(), tmp_path / "missing" / "a.onnx", "a folder that exists"),
        (make_tower(), tmp_path, "must name a file"),
    ):
        with pytest.raises(ValueError, match=cause):
            vitops.export_onnx(tower, path)
        assert "not patched" in vitops.describe(tower)
    assert not list(tmp_path.iterdir())
