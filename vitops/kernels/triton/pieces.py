"""Rows of a strided tensor, held as a tuple of tiles.

A tile's width must be a power of two. So a head of 72 or 80 channels is held as two pieces, of 64 and
16, which is 62.5% of the matrix work of one piece of 128.
"""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# For each piece: its first channel, its width, and the channel at which it is cut off.
Spans = tuple[tuple[int, int, int], ...]

_MIN_WIDTH = 16  # of a matrix product


@cache
def spans_of(start: int, end: int) -> Spans:
    """The narrowest one or two pieces that cover these channels."""
    if start == end:
        return ()
    whole = max(triton.next_power_of_2(end - start), _MIN_WIDTH)
    main = whole // 2
    rest = max(triton.next_power_of_2(max(end - start - main, 1)), _MIN_WIDTH)
    return ((start, main, end), (start + main, rest, end)) if rest < main else ((start, whole, end),)


class View(NamedTuple):
    """A tensor as a kernel's argument."""

    data: Any
    # In bytes, because Triton notes only whether an integer is a multiple of 16. A head stride of 72
    # elements would turn 16-byte loads into 2-byte ones.
    row_strides: tuple[int, ...]
    channel_stride: int


def view_of(x: Tensor) -> View:
    *row_strides, channel_stride = x.stride()
    size = x.element_size()
    return View(x, tuple([stride * size for stride in row_strides]), channel_stride)


@triton.jit
def rows_at(view, indices, mask):
    """The rows `view[*indices]`, for `load` and `store`. Only those in `mask`, if any, are ever touched."""
    ITEM_SIZE: tl.constexpr = view.data.dtype.element_ty.primitive_bitwidth // 8
    pointers = view.data
    for dim in tl.static_range(len(indices) - 1, -1, -1):  # a scalar head goes first, and is added once
        pointers = pointers + indices[dim].to(tl.int64) * (view.row_strides[dim] // ITEM_SIZE)
    if mask is None:
        mask = tl.full(pointers.shape, True, tl.int1)
    return pointers[:, None], view.channel_stride, mask[:, None]


@triton.jit
def rows_after(view, rows, count):
    """The rows of `view` that lie `count` tokens after `rows`."""
    ITEM_SIZE: tl.constexpr = view.data.dtype.element_ty.primitive_bitwidth // 8
    return rows[0] + tl.cast(count, tl.int64) * (view.row_strides[0] // ITEM_SIZE), rows[1], rows[2]


@triton.jit
def only_if(condition, mask):
    """`mask & condition`, for a scalar condition. The interpreter of triton 3.9 makes integers of that."""
    return tl.where(condition, mask, False)


@triton.jit
def _piece_at(rows, START: tl.constexpr, WIDTH: tl.constexpr, END: tl.constexpr):
    pointers, channel_stride, mask = rows
    channels = START + tl.arange(0, WIDTH)[None, :]
    if START + WIDTH > END:
        mask = mask & (channels < END)
    return pointers + channels.to(tl.int64) * channel_stride, mask


@triton.jit
def load(rows, SPANS: tl.constexpr):
    """What is masked reads as zero."""
    pieces = ()
    for i in tl.static_range(len(SPANS)):
        pointers, mask = _piece_at(rows, SPANS[i][0], SPANS[i][1], SPANS[i][2])
        pieces += (tl.load(pointers, mask, other=0.0),)
    return pieces


@triton.jit
def store(rows, SPANS: tl.constexpr, pieces):
    for i in tl.static_range(len(SPANS)):
        pointers, mask = _piece_at(rows, SPANS[i][0], SPANS[i][1], SPANS[i][2])
        tl.store(pointers, pieces[i].to(pointers.dtype.element_ty), mask)


@triton.jit
def zeros(ROWS: tl.constexpr, SPANS: tl.constexpr):
    pieces = ()
    for i in tl.static_range(len(SPANS)):
        pieces += (tl.full((ROWS, SPANS[i][1]), 0.0, tl.float32),)
    return pieces


@triton.jit
def scaled(pieces, factors):
    """Each row times its factor."""
    results = ()
    for i in tl.static_range(len(pieces)):
        results += (pieces[i] * factors[:, None],)
    return results


@triton.jit
def zeroed_unless(pieces, kept):
    """Rows that are not `kept` become zero, even if they hold NaN."""
    results = ()
    for i in tl.static_range(len(pieces)):
        results += (tl.where(kept[:, None], pieces[i], 0.0),)
    return results


@triton.jit
def inner_products(left, right, PRECISION: tl.constexpr):
    """`left @ right.T`, in float32."""
    total = tl.dot(left[0], tl.trans(right[0]), input_precision=PRECISION)
    for i in tl.static_range(1, len(left)):
        total = tl.dot(left[i], tl.trans(right[i]), total, input_precision=PRECISION)
    return total


@triton.jit
def add_weighted(totals, weights, pieces, PRECISION: tl.constexpr):
    """`totals + weights @ pieces`, with the weights rounded to the pieces' dtype."""
    weights = weights.to(pieces[0].dtype)
    results = ()
    for i in tl.static_range(len(pieces)):
        results += (tl.dot(weights, pieces[i], totals[i], input_precision=PRECISION),)
    return results
