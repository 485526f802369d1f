"""No file scatters to a row twice, since ONNX Runtime's threads race there (onnxruntime#18048)."""

import pytest
import torch
import torch.nn.functional as F

import vitops
from tests.support.runtimes import RUNTIMES, onnx_runtime
from tests.support.towers import GRIDS, WHOLE_NAMES, every_family, make_inputs, make_tower

onnx = pytest.importorskip("onnx")


def scatters_in(graph):
    for node in graph.node:
        if node.op_type.startswith("Scatter"):
            yield node
        for each in node.attribute:
            yield from scatters_in(each.g)


def assert_no_row_repeats(path, *calls):
    """It runs the file, with the indices and the data of each scatter as more outputs."""
    model = onnx.load(path)
    scatters = list(scatters_in(model.graph))
    names = {name for node in scatters for name in node.input[:2]} - {each.name for each in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    run = onnx_runtime(model.SerializeToString())
    for values in (run(*inputs) for inputs in calls):
        for node in scatters:
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            assert attributes.get("reduction", b"none") == b"none"
            data, indices = (values[name] for name in node.input[:2])
            numbers = torch.arange(data.numel()).view(data.shape)
            if node.op_type == "ScatterND":
                written = numbers[indices.unbind(-1)]
            else:
                axis = attributes.get("axis", 0)
                written = numbers.gather(axis, indices.long() % data.shape[axis])
            assert written.unique().numel() == written.numel(), node.name


@pytest.mark.parametrize("name", every_family(WHOLE_NAMES, quick=["qwen2_5_vl", "kimi_k25"]))
def test_a_tower(name, exported):
    stock = make_tower(name)
    assert_no_row_repeats(exported(name), *(make_inputs(stock, grid) for grid in GRIDS))


class Sums(torch.nn.Module):
    def forward(self, x, rows):
        start, both = torch.ones(7, 3, dtype=x.dtype), rows[:, None].expand(-1, 3)
        sized = x.new_zeros(x.shape[0] + 6, 3)
        return {
            "index_add": sized.index_add(0, rows, x, alpha=2),
            "columns": start.T.index_add(1, rows, x.T),
            "index_put": start.index_put((rows - 7, rows % 3), x[:, 0], accumulate=True),
            "scatter_add": start.scatter_add(0, both, x),
            "counts": start[:, 0].int().scatter_add(0, rows, torch.ones_like(rows).int()),
            "own sum": start.scatter_reduce(0, both, x, "sum", include_self=False),
            "least": start[:, 0].scatter_reduce(0, rows, x[:, 1], "amin"),
            "bags": F.embedding_bag(rows, start, torch.tensor([0, 0, 2]), mode="sum", per_sample_weights=x[:, 0]),
        }


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_program_that_sums_into_rows(runtime, tmp_path):
    def inputs(count):
        return torch.rand(count, 3), torch.randint(6, (count,))

    program = torch.export.export(Sums(), inputs(9), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},) * 2)
    vitops.export_onnx(program, path := tmp_path / "sums.onnx")
    assert_no_row_repeats(path, inputs(50))
    model = runtime(path)
    for count in (2, 33, 20_000):
        x, rows = inputs(count)
        x[0, 2], x[1, 0] = torch.nan, 1e12  # Neither may touch another row.
        expected = Sums()(x.double(), rows)
        torch.testing.assert_close(dict(model(x, rows)), expected, check_dtype=False, equal_nan=True, rtol=1e-6, atol=0)
