"""Rotary: one launch for one tensor or two, forward or inverse."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vitops.kernels.calls import RotaryCall
from vitops.kernels.choice.tiles import ROTARY
from vitops.kernels.triton.launch import Launch, launch_all
from vitops.kernels.triton.pieces import Spans, View, load, rows_at, spans_of, store, view_of
from vitops.meta.rotary import rotary_outputs


@cache
def rotary_spans(size: int, pairs: int, interleaved: bool) -> Spans:
    """A head's pieces as `rotate` takes them: those that turn, in the tables' order, then those that do not."""
    if interleaved:
        turning = tuple((2 * start, 2 * width, 2 * end) for start, width, end in spans_of(0, pairs))
    else:
        turning = spans_of(0, pairs) + spans_of(pairs, 2 * pairs)
    return turning + spans_of(2 * pairs, size)


@triton.jit
def _widened(x):
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def _turn(first, second, cos, sin, INVERSE: tl.constexpr):
    x, y, cos, sin = _widened(first), _widened(second), _widened(cos), _widened(sin)
    if INVERSE:
        sin = -sin
    return (x * cos - y * sin).to(first.dtype), (y * cos + x * sin).to(first.dtype)


@triton.jit
def rotate(x, cos, sin, INTERLEAVED: tl.constexpr, INVERSE: tl.constexpr):
    """The pieces of `x`, turned by the pieces of the tables and rounded to their dtype."""
    results = ()
    if INTERLEAVED:
        for i in tl.static_range(len(cos)):
            first, second = tl.split(tl.reshape(x[i], (cos[i].shape[0], cos[i].shape[1], 2)))
            first, second = _turn(first, second, cos[i], sin[i], INVERSE)
            results += (tl.reshape(tl.join(first, second), x[i].shape),)
    else:
        seconds = ()
        for i in tl.static_range(len(cos)):
            first, second = _turn(x[i], x[len(cos) + i], cos[i], sin[i], INVERSE)
            results += (first,)
            seconds += (second,)
        results += seconds
    for i in tl.static_range(len(results), len(x)):
        results += (x[i],)
    return results


@triton.jit
def _rotate_block(
    x, out, cos, sin, block, batches, tokens, heads,
    SPANS: tl.constexpr, TABLE_SPANS: tl.constexpr, INTERLEAVED: tl.constexpr, INVERSE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    # Rows run over heads first: neighbours in memory, which read the same row of the tables.
    rows = block * BLOCK + tl.arange(0, BLOCK)
    batch, token, head = rows // heads // tokens, rows // heads % tokens, rows % heads
    inside = batch < batches
    pieces = load(rows_at(x, (batch, token, head), inside), SPANS)
    cos_pieces = load(rows_at(cos, (batch, token), inside), TABLE_SPANS)
    sin_pieces = load(rows_at(sin, (batch, token), inside), TABLE_SPANS)
    pieces = rotate(pieces, cos_pieces, sin_pieces, INTERLEAVED, INVERSE)
    store(rows_at(out, (batch, token, head), inside), SPANS, pieces)


@triton.jit(do_not_specialize=["batches", "tokens", "q_heads", "k_heads", "q_blocks"])
def rotary_kernel(
    q, q_out, k, k_out, cos, sin, batches, tokens, q_heads, k_heads, q_blocks,
    SPANS: tl.constexpr, TABLE_SPANS: tl.constexpr, INTERLEAVED: tl.constexpr, INVERSE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    if block < q_blocks:
        _rotate_block(
            q, q_out, cos, sin, block, batches, tokens, q_heads, SPANS, TABLE_SPANS, INTERLEAVED, INVERSE, BLOCK
        )
    else:
        block -= q_blocks
        _rotate_block(
            k, k_out, cos, sin, block, batches, tokens, k_heads, SPANS, TABLE_SPANS, INTERLEAVED, INVERSE, BLOCK
        )


def _batched_view(x: Tensor, batches: int, row_dims: int) -> View:
    # The stride of a lone batch follows T, and a change in its alignment would compile again.
    view = view_of(x)
    return View(x, (0, *view.row_strides[-row_dims:]), view.channel_stride) if batches == 1 else view


def run(call: RotaryCall) -> tuple[Tensor, ...]:
    outs = rotary_outputs(call.xs)
    launch_all(_launches, (call.cos, call.sin, *call.xs, *outs), (call.interleaved, call.inverse))
    return outs


def _launches(cos: Tensor, sin: Tensor, *rest: Any) -> Iterator[Launch]:
    *tensors, (interleaved, inverse) = rest
    xs, outs = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    q, k = xs[0], xs[-1]  # one tensor stands for both, and no block of the second is launched
    batches, (tokens, _, size) = q.shape[:-3].numel(), q.shape[-3:]
    blocks = [-(-batches * tokens * x.shape[-2] // ROTARY.rows) for x in xs]
    views = [_batched_view(x, batches, 2) for x in (q, outs[0], k, outs[-1])]
    views += [_batched_view(table, batches, 1) for table in (cos, sin)]
    counts = batches, tokens, q.shape[-2], k.shape[-2], blocks[0]
    spans = rotary_spans(size, cos.shape[-1], interleaved), spans_of(0, cos.shape[-1])
    yield Launch(rotary_kernel, sum(blocks), ROTARY, (*views, *counts, *spans, interleaved, inverse, ROTARY.rows))
