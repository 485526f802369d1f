"""ONNX Runtime's own tools take the file."""

from functools import partial

import pytest

from tests.support.runtimes import onnx_runtime, stock_outputs
from tests.support.towers import GRIDS, WHOLE_NAMES, assert_near, every_family, make_inputs, make_tower

onnx = pytest.importorskip("onnx")
quantization = pytest.importorskip("onnxruntime.quantization")


@pytest.mark.parametrize("name", every_family(WHOLE_NAMES, quick=["idefics3"]))
def test_quantize_dynamic(name, exported, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime", "1.24")  # Up to 1.23, its shape inference ignores a Shape node's range.
    monkeypatch.chdir(tmp_path)  # When shape inference fails, it leaves files in the current folder.
    quantization.quant_pre_process(exported(name), "prepared.onnx")
    # Without VNNI, its products of signed weights overflow.
    quantize = partial(quantization.quantize_dynamic, weight_type=quantization.QuantType.QUInt8)
    quantize("prepared.onnx", "after.onnx")
    quantize(exported(name), "alone.onnx")
    stock, prepared, quantised = make_tower(name), onnx_runtime("prepared.onnx"), []
    for path in ("after.onnx", "alone.onnx"):
        assert sum(node.op_type == "MatMulInteger" for node in onnx.load(path).graph.node) >= 8
        quantised.append(onnx_runtime(path))
    for grid in GRIDS:
        inputs = make_inputs(stock, grid)
        expected = stock_outputs(stock, inputs)
        assert_near(prepared(*inputs), expected, 1e-4)
        for found in (model(*inputs) for model in quantised):
            # Tiny random towers lose a few percent to int8. A wrong segment or position loses far more.
            assert all((found[key] - right).norm() <= 0.15 * right.norm() for key, right in expected.items())


def test_no_weight_has_a_second_note_of_its_shape(exported):
    """ONNX Runtime 1.22 transposes weights as it quantises, and then finds such a note wrong."""
    graph = onnx.load(exported("qwen2_5_vl")).graph
    assert not {each.name for each in graph.initializer} & {each.name for each in graph.value_info}
