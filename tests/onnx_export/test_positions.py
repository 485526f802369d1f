"""Every patch gets stock's rows of the position table, whatever a runtime does with floats."""

import pytest
import torch
import torch.nn.functional as F

import vitops
from tests.support.runtimes import RUNTIMES, onnx_runtime, openvino, openvino_in_bfloat16, stock_outputs
from tests.support.towers import assert_near, make_inputs, make_tower

onnx = pytest.importorskip("onnx")

slow = pytest.mark.slow
EVERY_PRECISION = [*RUNTIMES, pytest.param(openvino_in_bfloat16, marks=slow)]
MOST_PATCHES = 4096
# These are the tables of released checkpoints. A tiny tower's patch is four pixels a side.
REAL_TABLES = {
    "minicpmv4_6": {"image_size": 4 * 70},
    "idefics3": {"image_size": 4 * 26},
    "smolvlm": {"image_size": 4 * 27},
    "qwen3_vl": {"num_position_embeddings": 48**2},
    "glm4v": {"image_size": 4 * 24},
    "paddleocr_vl": {"image_size": 4 * 27},
    "kimi_k25": {"pos_emb_height": 64, "pos_emb_width": 64},
    "muse_glimmer": {"pos_emb_height": 32, "pos_emb_width": 32},
    "cosmos3_edge": {"num_patches": 16**2},
}
BUCKETED = ["minicpmv4_6", "idefics3", "smolvlm"]


def rows_of_the_table(path, folder):
    """Cut a tower's file off where it looks up the position table."""
    model = onnx.load(path)
    (lookup,) = [node for node in model.graph.node if node.input[0].endswith("position_embedding.weight")]
    onnx.utils.extract_model(path, folder / "rows.onnx", [each.name for each in model.graph.input], [lookup.input[1]])
    return folder / "rows.onnx"


@torch.no_grad()
def stock_rows(stock, inputs):
    seen = []
    with stock.embeddings.position_embedding.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        stock.embeddings(*inputs)
    return seen[0].cpu()


def strips(stock, shapes):
    """Blank inputs with these counts of rows and columns."""
    sizes = torch.tensor(shapes)
    if hasattr(stock, "vit_merger"):
        return torch.zeros(1, 3, 4, 4 * int(sizes.prod(1).sum())), sizes
    down, across = (torch.arange(each.max()) < each[:, None] for each in sizes.T)
    return torch.zeros(len(sizes), 3, 4 * down.shape[1], 4 * across.shape[1]), down[:, :, None] & across[:, None]


@pytest.mark.parametrize("runtime", EVERY_PRECISION)
@pytest.mark.parametrize(
    ("name", "most"), [("minicpmv4_6", 160), *(pytest.param(name, MOST_PATCHES, marks=slow) for name in BUCKETED)]
)
def test_every_index_of_every_size(name, most, runtime, exported, tmp_path):
    stock = make_tower(name, **REAL_TABLES[name]).cpu()
    model = runtime(rows_of_the_table(exported(name, **REAL_TABLES[name]), tmp_path))
    for first in range(1, most, 32):
        sizes = range(first, first + 32)
        # Rows and columns share one table, so past the usual sizes only rows are tried.
        for shapes in [[(size, 2) for size in sizes], [(2, size) for size in sizes]][: 2 if first < 512 else 1]:
            inputs = strips(stock, shapes)
            assert torch.equal(*model(*inputs).values(), stock_rows(stock, inputs)), shapes
    with pytest.raises(Exception, match=f"at most {MOST_PATCHES} patches a side"):
        model(*strips(stock, [(MOST_PATCHES + 1, 2)]))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_masks_that_are_not_rectangles(runtime, exported, tmp_path):
    """Stock takes the sizes from the first row and column, so an index may pass its size, and a size may be zero."""
    stock, model = make_tower("idefics3").cpu(), runtime(rows_of_the_table(exported("idefics3"), tmp_path))
    mask = torch.rand(64, 6, 7, generator=torch.Generator().manual_seed(0)) < torch.linspace(0, 1, 64)[:, None, None]
    inputs = torch.zeros(64, 3, 24, 28), mask
    assert torch.equal(*model(*inputs).values(), stock_rows(stock, inputs))
    with pytest.raises(Exception, match="a row for each row of patches"):
        runtime(exported("idefics3"))(inputs[0], mask.mT.contiguous())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("idefics3", {}),
        ("minicpmv4_6", REAL_TABLES["minicpmv4_6"]),
        *(pytest.param(name, changes, marks=slow) for name, changes in REAL_TABLES.items() if name != "minicpmv4_6"),
    ],
)
def test_no_index_comes_from_a_float(name, changes, exported):
    graph = onnx.load(exported(name, **changes)).graph
    floats = {each.name for each in graph.value_info if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    inexact = set()
    for node in graph.node:
        if " " in node.name:  # This is a check, which is named by its message, and gives exactly 1 or fails.
            floats -= {each.output[0] for each in graph.node if node.output[0] in each.input} | set(node.output)
            continue
        given = [each in inexact or each in floats for each in node.input]
        assert not (node.op_type.startswith(("Gather", "Scatter")) and given[1]), node.name
        if any(given) and node.op_type not in ("Shape", "Size"):
            inexact.update(node.output)


@slow
@pytest.mark.parametrize("name", REAL_TABLES)
def test_a_tower_with_a_real_table(name, exported):
    stock, path = make_tower(name, **REAL_TABLES[name]), exported(name, **REAL_TABLES[name])
    models = onnx_runtime(path), openvino(path)
    for grid in [[(1, 10, 25)], [(1, 7, 14), (1, 21, 3)], *([(1, rows, 2)] for rows in (5, 9, 13, 27, 35))]:
        inputs = make_inputs(stock, grid)
        expected = stock_outputs(stock, inputs)
        for model in models:
            assert_near(model(*inputs), expected, 1e-4)


@slow
@pytest.mark.parametrize("name", REAL_TABLES)
def test_a_real_table_in_bfloat16_is_as_near_float32_as_stocks(name, exported):
    exact, stock = make_tower(name, **REAL_TABLES[name]), make_tower(name, **REAL_TABLES[name]).bfloat16()
    model = openvino_in_bfloat16(exported(name, **REAL_TABLES[name]))
    for grid in ([(1, 10, 25)], [(1, 7, 14), (1, 21, 3)]):
        inputs = make_inputs(exact, grid)
        found, theirs = model(*inputs), stock_outputs(stock, make_inputs(stock, grid))
        for key, right in stock_outputs(exact, inputs).items():
            assert (found[key] - right).norm() <= 2 * (theirs[key] - right).norm()


class Resamples(torch.nn.Module):
    def __init__(self, *how):
        super().__init__()
        self.how = how

    def forward(self, patches, grid):
        return torch.ops.vitops.grid_interpolation(grid, patches.shape[0], 1, *self.how)


@slow
@pytest.mark.parametrize("how", [(48, "bilinear", True), (27, "bilinear", False), (64, "bicubic", False)], ids=str)
def test_the_taps_of_every_size(how, tmp_path):
    stock = pytest.importorskip("transformers.vision_utils").get_vision_interpolation_indices_and_weights
    example, free = (torch.zeros(8), torch.tensor([[1, 2, 2]] * 2)), {0: torch.export.Dim.DYNAMIC}
    vitops.export_onnx(torch.export.export(Resamples(*how), example, dynamic_shapes=(free, free)), tmp_path / "a.onnx")
    side, mode, align_corners = how
    table = torch.arange(side * side, dtype=torch.float64).cos()
    for model in (onnx_runtime(tmp_path / "a.onnx"), openvino(tmp_path / "a.onnx")):
        for first in range(1, 1024, 64):
            grid = torch.tensor([row for size in range(first, first + 64) for row in ([1, size, 1], [1, 1, size])])
            indices, weights = model(torch.zeros(int(grid.prod(1).sum())), grid).values()
            assert torch.equal(indices, stock(grid, *how)[0])
            image = table.view(1, 1, side, side)
            right = [
                F.interpolate(image, each, mode=mode, align_corners=align_corners) for each in grid[:, 1:].tolist()
            ]
            expected = torch.cat([each.flatten() for each in right])
            torch.testing.assert_close((table[indices] * weights).sum(1), expected, rtol=0, atol=1e-5)


@slow
def test_other_uses_of_bucketize_are_left_alone(tmp_path):
    class Own(torch.nn.Module):
        def forward(self, index, size):
            return torch.bucketize(1 - index / size, torch.arange(0.25, 1, 0.25), right=True)

    inputs = torch.tensor([1, 2000, 4999, -3]), torch.tensor([5000] * 4)
    vitops.export_onnx(torch.export.export(Own(), inputs), tmp_path / "own.onnx")
    assert next(iter(onnx_runtime(tmp_path / "own.onnx")(*inputs).values())).tolist() == [3, 2, 0, 3]


@slow
def test_fractions_that_are_rounded_to_the_pixels_dtype(tmp_path):
    """Idefics3 does this in transformers 5.17, and so moves patches that are only near a boundary."""

    class Rounds(torch.nn.Module):
        def forward(self, sizes):
            fractions = torch.arange(256, dtype=torch.float32)[None] * (1.0 / sizes)[:, None]
            return torch.bucketize(fractions.clamp(max=1 - 1e-6).half(), torch.arange(1 / 27, 1, 1 / 27), right=True)

    sizes = torch.arange(1, 257)
    vitops.export_onnx(torch.export.export(Rounds(), (sizes,)), tmp_path / "own.onnx")
    assert "Reciprocal" not in {node.op_type for node in onnx.load(tmp_path / "own.onnx").graph.node}
    for runtime in (onnx_runtime, openvino):
        assert torch.equal(*runtime(tmp_path / "own.onnx")(sizes).values(), Rounds()(sizes))
