"""What plain PyTorch cannot say to the exporter: a check that fails, exact constants, buckets, and attention's loop.

Each segment is cut into chunks of queries, all padded to one length, and a step of the loop takes as many chunks as
fit a budget of scores. So short windows go as a batch, a long segment goes a piece at a time, and memory is linear.
The steps' results are the loop's scan outputs. A sequence of them crashes OpenVINO, and to join them one by one is
quadratic.

ONNX Runtime's `quant_pre_process` gives up where two sizes that broadcast have different names. So each size that
comes from a value is that of one `Range`, and no `Expand` or `Reshape` takes such a size. It also loses
the rank of a `ReduceMax` along an axis.
"""

from functools import cache
from typing import Any, TypeVar, Union

import torch
from onnxscript import BOOL, DOUBLE, FLOAT, INT64, graph, script
from onnxscript import opset18 as op
from onnxscript.values import Opset

from vitops.integrations.onnx import lowering  # noqa: F401 (it defines the ops)

_Real = TypeVar("_Real", bound=Union[FLOAT, DOUBLE])  # noqa: UP007 (onnxscript takes no `|`)

OPSET = 18
_MAX_CHUNK = 512
_SCORES_A_STEP = 1 << 16  # for each head
_FAR = 1 << 29  # an open side of a window; sums of it fit 32 bits
_END = 2**31 - 1  # Shape inference takes a slice that stops here to reach the end.


def _require(x: Any, condition: Any, message: str) -> Any:
    """By a reshape to too many values, and by an index that is out of range.

    Some runtimes let such an index pass, and OpenVINO does not look again at a reshape that has just failed.
    """
    excess = op.Cast(op.Not(op.Reshape(condition, [1])), to=INT64.dtype)
    # Two sizes, since an optimiser puts -1 in the place of a single unknown one.
    square = op.Reshape(op.Constant(value_floats=[1.0]), op.Add(op.Concat(excess, excess, axis=0), 1))
    row = op.GatherND(square, op.Mul(excess, 2))
    for each in (square, row):
        each.producer().name = message  # which the runtime's error shows
    one = op.CastLike(_sum(row), x)
    return op.And(x, one) if x.dtype == BOOL.dtype else op.Mul(x, one)


def _owners(starts: Any, places: Any) -> Any:
    """For each of a range of places, the last of `starts` that is not after it. No start is beyond their count."""
    count, numbers = op.Gather(op.Shape(places), 0), op.Range(0, op.Gather(op.Shape(starts), 0), 1)
    zeros = op.Mul(op.Range(0, op.Add(op.Add(count, op.Gather(op.Shape(starts), 0)), 1), 1), 0)
    # A run of equal starts is counted by the numbers at its two ends. Those within write to spare slots of their own.
    own, padded, spare = (
        op.Gather(starts, numbers),
        op.Pad(op.Add(starts, 1), [1, 1]),
        op.Add(op.Add(numbers, count), 1),
    )
    before, after = (op.Equal(op.Gather(padded, op.Add(numbers, side)), op.Add(own, 1)) for side in (0, 2))
    first = op.ScatterElements(zeros, op.Where(before, spare, own), numbers)
    end = op.ScatterElements(zeros, op.Where(after, spare, own), op.Add(numbers, 1))
    return op.Sub(op.CumSum(op.Gather(op.Sub(end, first), places), 0), 1)


@cache
def _loop(gives_lse: bool, is_banded: bool, is_capped: bool, has_slopes: bool, has_tables: bool) -> Any:
    """Two loops, so that the one whose result is not used is dropped. `chunks` is `[steps, chunks, 5]`.

    The slopes and the two tables have a row for each query. A loop never reads what its flags leave out.
    """
    # The exporter tells functions by name.
    name = f"vitops.{is_banded:d}{gives_lse:d}{is_capped:d}{has_slopes:d}{has_tables:d}"

    @script(Opset(name, 1), default_opset=op)
    def loop(
        q: _Real,
        k: _Real,
        v: _Real,
        chunks: INT64,
        lanes: INT64,
        left: INT64,
        right: INT64,
        cap: _Real,
        slopes: _Real,
        row_bias: _Real,
        column_bias: _Real,
    ) -> _Real:
        @graph()
        def step(index: INT64, goes_on: BOOL):  # type: ignore[no-untyped-def]
            first, last, first_key, keys, own_key = op.Split(op.Gather(chunks, index), axis=1, num_outputs=5)
            columns = op.Range(0, op.Max(op.ReduceMax(keys, keepdims=0), 1), 1)
            # Padding repeats the segment's own rows, so that no other's NaN is multiplied by zero.
            key_rows = first_key + op.Min(columns, op.Max(keys - 1, 0))
            query_rows = op.Min(first + lanes, last)
            queries = op.Transpose(op.Gather(q, query_rows), perm=[0, 2, 1, 3])
            scores = op.MatMul(queries, op.Transpose(op.Gather(k, key_rows), perm=[0, 2, 3, 1]))
            ahead = columns - op.Unsqueeze(own_key + lanes, [2])
            if is_capped:
                scores = op.Tanh(scores * op.Gather(cap, 0)) * op.Gather(cap, 1)
            if has_slopes:
                slope = op.Transpose(op.Gather(slopes, query_rows), perm=[0, 2, 1, 3])
                scores = scores - slope * op.Unsqueeze(op.CastLike(op.Abs(ahead), scores), [1])
            if has_tables:
                by_row = op.Transpose(op.Gather(row_bias, query_rows), perm=[0, 2, 1, 3])
                by_column = op.Transpose(op.Gather(column_bias, query_rows), perm=[0, 2, 1, 3])
                width = op.Gather(op.Shape(column_bias), 2)
                column = op.Mod(columns, width)
                row = op.Div(columns - column, width)
                scores = scores + (op.Gather(by_row, row, axis=3) + op.Gather(by_column, column, axis=3))
            visible = op.Unsqueeze(columns < keys, [1])
            if is_banded:
                visible = op.And(visible, op.And(ahead <= right, op.Neg(ahead) <= left))
            visible = op.Unsqueeze(visible, [1])
            hidden = op.CastLike(op.Constant(value_float=float("-inf")), scores)
            scores = op.Where(visible, scores, hidden)
            if has_tables:
                visible = op.Not(op.Equal(scores, hidden))
            sees = op.ReduceSum(op.Cast(visible, to=1), [3]) > 0.0
            if gives_lse:
                highest = op.GatherElements(scores, op.ArgMax(scores, axis=3), axis=3)
                total = highest + op.Log(op.ReduceSum(op.Exp(scores - highest), [3]))
                result = op.Where(sees, total, hidden)
            else:
                values = op.Transpose(op.Gather(v, key_rows), perm=[0, 2, 1, 3])
                result = op.Where(
                    sees,
                    op.MatMul(op.Softmax(scores, axis=3), values),
                    op.CastLike(op.Constant(value_float=0.0), scores),
                )
            return op.Identity(goes_on), op.Transpose(result, perm=[0, 2, 1, 3])

        return op.Loop(op.Gather(op.Shape(chunks), 0), op.Cast(1, to=9), body=step)

    return loop


def _attend(
    q: Any,
    k: Any,
    v: Any,
    offsets: Any,
    key_offsets: Any,
    left: int,
    right: int,
    cap: list[float],
    slopes: Any,
    row_bias: Any,
    column_bias: Any,
) -> tuple[Any, Any]:
    heads, group, tokens = q.shape[1], q.shape[1] // k.shape[1], op.Gather(op.Shape(q), 0)
    # A row of zeros, and an empty segment that owns all that is past the end, leave no index out of range.
    q, k, v = (op.Pad(x, [0, 0, 0, 1, 0, 0]) for x in (q, k, v))
    if group > 1:
        k, v = (op.Gather(x, [head // group for head in range(heads)], axis=1) for x in (k, v))
    lengths, key_lengths = (
        op.Pad(op.Sub(op.Slice(x, [1], [_END]), op.Slice(x, [0], [-1])), [0, 1]) for x in (offsets, key_offsets)
    )

    # At most twice the mean length, so that padding at most triples the queries.
    mean = op.Div(_sum(lengths), op.Max(_sum(op.Min(lengths, 1)), 1))
    size = op.Max(op.Min(_max(lengths), op.Mul(mean, 2), _MAX_CHUNK), 1)
    counts = _divide_up(lengths, size)
    first_chunks, total = op.CumSum(counts, 0, exclusive=1), op.Add(_sum(counts), 1)
    # Only a run of segments shorter than this shares a step.
    longest = op.Max(_max(op.Mul(key_lengths, op.Min(lengths, 1))), 1)
    per_step = op.Max(op.Min(op.Div(op.Div(_SCORES_A_STEP, size), longest), total), 1)
    padded = op.Mul(_divide_up(total, per_step), per_step)

    numbers = op.Range(0, padded, 1)
    segment = _owners(first_chunks, numbers)
    start, length, keys, first_key = (op.Gather(x, segment) for x in (offsets, lengths, key_lengths, key_offsets))
    place = op.Mul(op.Sub(numbers, op.Gather(first_chunks, segment)), size)
    last = op.Add(start, op.Max(op.Sub(length, 1), 0))
    fields = op.Add(start, place), last, first_key, keys, op.Add(place, op.Sub(keys, length))
    any_count = op.Constant(value_ints=[-1])
    chunks = op.Concat(*(op.Unsqueeze(x, [1]) for x in fields), axis=1)
    chunks = op.Gather(chunks, op.Add(op.Unsqueeze(op.Range(0, padded, per_step), [1]), op.Range(0, per_step, 1)))

    # Rows past the last offset take the first row of the spare chunk, which sees no key.
    rows = op.Range(0, tokens, 1)
    owner = _owners(offsets, rows)
    within = op.Mul(op.Sub(rows, op.Gather(offsets, owner)), op.Min(op.Gather(lengths, owner), 1))
    slots = op.Add(op.Mul(op.Gather(first_chunks, owner), size), within)
    sides = [op.Constant(value_int=_FAR if side < 0 else min(side, _FAR)) for side in (left, right)]
    if slopes is not None:
        slopes = op.Unsqueeze(op.Gather(op.Pad(slopes, [0, 0, 1, 0]), owner), [2])
    biases = [q if x is None else op.Pad(x, [0, 0, 0, 1, 0, 0]) for x in (slopes, row_bias, column_bias)]
    flags = left >= 0 or right >= 0, bool(cap), slopes is not None, row_bias is not None
    inputs = q, k, v, chunks, op.Range(0, size, 1), *sides, op.CastLike(_constant(cap), q) if cap else q, *biases
    out, lse = (_loop(gives_lse, *flags)(*inputs) for gives_lse in (False, True))
    out = op.Gather(
        op.Reshape(out, op.Concat(any_count, op.Shape(q, start=1, end=2), op.Shape(v, start=2), axis=0)), slots
    )
    return out, op.Transpose(op.Gather(op.Reshape(lse, [-1, heads]), slots), perm=[1, 0])


def _sum(x: Any) -> Any:
    return op.ReduceSum(x, keepdims=0)


def _max(x: Any) -> Any:
    return op.ReduceMax(x, keepdims=0)


def _divide_up(x: Any, divisor: Any) -> Any:
    return op.Div(op.Add(x, op.Sub(divisor, 1)), divisor)


def _constant(values: list[float]) -> Any:
    return op.Constant(value_floats=values)


def _as_long_as(x: Any, places: Any) -> Any:
    """`places` is a range. This is no `Reshape`, since an optimiser would put -1 in the place of its size."""
    is_as_long = op.Equal(op.Size(x), op.Size(places))
    return op.Gather(x, _require(places, is_as_long, "the counts of repeats must add up to the items given"))


def _buckets(index: Any, size: Any, starts: Any) -> Any:
    """How many boundaries each index has reached. `starts` holds the first index that does, by size and boundary."""
    most = starts.shape[0] - 1
    held = op.Max(op.Min(size, most), 0)
    is_held = op.Equal(_sum(op.Abs(op.Sub(size, held))), 0)
    row = op.Gather(starts, _require(held, is_held, f"an image may have at most {most} patches a side"))
    reached = op.GreaterOrEqual(op.Unsqueeze(op.CastLike(index, starts), [-1]), row)
    # OpenVINO 2026.5 gives wrong integers, from seven tiles on, if this is a `ReduceSum`.
    counts = op.CumSum(op.Cast(reached, to=INT64.dtype), -1)
    return op.Gather(counts, starts.shape[1] - 1, axis=-1)


_ops = torch.ops._vitops
TABLE: Any = {
    _ops.require.default: _require,
    _ops.attend.default: _attend,
    _ops.constant.default: _constant,
    _ops.as_long_as.default: _as_long_as,
    _ops.buckets.default: _buckets,
}
