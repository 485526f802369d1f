"""Put a form that writes no row twice in the place of each scatter that combines its updates.

ONNX Runtime shares a scatter's updates between threads, which race on a repeated row (onnxruntime#18048). So the
updates are sorted by row, and each takes in those of its row that lie 1, 2, 4 and so on places later. The first of a
row then holds them all, summed pairwise. Memory is linear, and a NaN stays in its own row, as it would not in a
difference of running sums.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from onnxscript import ir

_COMBINERS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_INT64 = ir.DataType.INT64


def remove_races(model: Any) -> None:
    scatters = [node for node in model.graph.all_nodes() if node.op_type in ("ScatterND", "ScatterElements")]
    # `scatter_reduce` without `include_self` first resets its rows, by a plain scatter with the same indices.
    may_repeat = {node.inputs[1] for node in scatters if _combiner(node)}
    numbers = count()
    for node in scatters:
        if node.inputs[1] in may_repeat:
            op = _Nodes(numbers)
            result = _without_repeats(op, node)
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], op.made, node.outputs, [result])


def _combiner(scatter: Any) -> str | None:
    return _COMBINERS.get(scatter.attributes.get_string("reduction", "none"))


class _Nodes:
    """`op.Add(x, 1)` makes that node, and returns its output. An input that is no value is an integer constant."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.numbers = numbers
        self.made: list[Any] = []

    def value(self, dtype: Any = None, shape: list[Any] | None = None) -> Any:
        kind, dims = dtype and ir.TensorType(dtype), None if shape is None else ir.Shape(shape)
        return ir.Value(name=f"vitops.scatter.{next(self.numbers)}", type=kind, shape=dims)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def add(*inputs: Any, results: int = 1, **attributes: Any) -> Any:
            values = [x if isinstance(x, ir.Value) else self.Constant(value=ir.tensor(x, _INT64)) for x in inputs]
            outputs = [self.value() for _ in range(results)]
            self.made.append(ir.node(op_type, values, attributes, outputs=outputs, name=outputs[0].name))
            return outputs if results > 1 else outputs[0]

        return add


def _without_repeats(op: _Nodes, scatter: Any) -> Any:
    data, indices, updates = scatter.inputs
    is_by_element = scatter.op_type == "ScatterElements"
    # The first `depth` dimensions of the data choose a row, and a row has the others.
    depth = len(data.shape) if is_by_element else indices.shape[-1]
    row_rank = len(data.shape) - depth
    total = op.Gather(op.Shape(data), 0)
    for dim in range(1, depth):
        total = op.Mul(total, op.Gather(op.Shape(data), dim))
    numbers = op.Range(0, total, 1)
    numbers = numbers if depth == 1 else op.Reshape(numbers, op.Shape(data, end=depth))
    axis = scatter.attributes.get_int("axis", 0)
    rows = op.GatherElements(numbers, indices, axis=axis) if is_by_element else op.GatherND(numbers, indices)
    if (rank := len(updates.shape) - row_rank) != 1:
        rows = op.Reshape(rows, [-1])
        updates = op.Reshape(updates, op.Concat(op.Shape(rows), op.Shape(updates, start=rank), axis=0), allowzero=1)

    # Runtimes have the ops below for wide types alone.
    wide = data.dtype if data.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    wide = wide if data.dtype.is_floating_point() else _INT64
    # One more update, to a row past the last, stands for none and leaves nothing empty.
    spare = op.Gather(op.Shape(rows), 0)
    # OpenVINO 2026.5 would pad with zero here, and not with a value that comes from a size.
    rows = op.Concat(rows, op.Unsqueeze(total, [0]), axis=0)
    updates = op.Pad(op.Cast(updates, to=wide), [0] * (row_rank + 1) + [1] + [0] * row_rank)
    places = op.Range(0, op.Add(spare, 1), 1)
    order = op.Gather(op.TopK(rows, op.Shape(rows), largest=0, results=2)[1], places)
    rows = op.Gather(rows, order)

    def later(op: _Nodes, span: Any) -> tuple[Any, Any]:
        """The place that is `span` after each, and whether it has an update to the same row."""
        partner = op.Min(op.Add(places, span), spare)
        return partner, op.And(op.Equal(op.Gather(rows, partner), rows), op.Less(places, spare))

    def combined(op: _Nodes, where: Any, old: Any, new: Any) -> Any:
        where = op.Unsqueeze(where, list(range(-row_rank, 0))) if row_rank else where
        return op.Where(where, getattr(op, name)(old, new) if (name := _combiner(scatter)) else new, old)

    inner = _Nodes(op.numbers)
    inputs = [op.value(_INT64, []), op.value(ir.DataType.BOOL, []), op.value(_INT64, []), op.value(wide)]
    *_, span, sums = inputs
    (partner, is_same), doubled = later(inner, span), inner.Mul(span, 2)
    goes_on = inner.Greater(inner.ReduceSum(inner.Cast(later(inner, doubled)[1], to=_INT64), keepdims=0), 0)
    outputs = [goes_on, doubled, combined(inner, is_same, sums, inner.Gather(sums, partner))]
    for output, like in zip(outputs, inputs[1:], strict=True):
        output.type, output.shape = like.type, like.shape
    body = ir.Graph(inputs, outputs, nodes=inner.made, name=f"{goes_on.name}_body")
    _, sums = op.Loop(64, op.Cast(1, to=ir.DataType.BOOL), 1, op.Gather(updates, order), body=body, results=2)

    # The first update of a row notes its place. Each other writes to a slot of its own, past the rows.
    is_first = op.Or(op.Equal(places, 0), op.Less(op.Gather(rows, op.Max(op.Sub(places, 1), 0)), rows))
    slots = op.Where(is_first, rows, op.Add(total, places))
    nowhere = op.Max(op.Neg(op.Range(0, op.Add(op.Add(total, spare), 1), 1)), spare)
    first = op.Gather(op.ScatterElements(nowhere, slots, places), numbers)
    result = combined(op, op.Less(first, spare), op.Cast(data, to=wide), op.Gather(sums, first))
    return result if wide == data.dtype else op.Cast(result, to=data.dtype)
