"""From q . k to a score, for every kernel: the scale, a soft cap, ALiBi and a grid's bias.

An option that a call lacks is None, and compiles to nothing. With none at all the products stay as they are, and the
softmax scales them after it has subtracted their maximum.
"""

from math import e, log2
from typing import Any, NamedTuple

import triton
import triton.language as tl

from vitops.kernels.triton.chunks import hide_unseen
from vitops.kernels.triton.grid import hide_past_the_end
from vitops.kernels.triton.pieces import inner_products

LOG2_E = tl.constexpr(log2(e))
_LARGEST = tl.constexpr(3e38)
_SATURATED = tl.constexpr(10.0)  # From here on, tanh is 1 in float32.
# sinh(x) / x, from x^12 down to 1. It is a minimax fit for the tanh that it gives, which is within 4e-9 of its size.
_SINH = tl.constexpr((2.27856856e-10, 2.33458409e-8, 2.77293833e-6, 1.98341589e-4, 8.33344148e-3, 0.166666624, 1.0))


class Change(NamedTuple):
    """What holds for all the scores of one segment and head."""

    scale: Any
    softcap: Any
    slope: Any


@triton.jit
def slope_at(slopes, chunk, head, segments):
    """None if the call has no slopes. The rows past the last offset have none of their own."""
    if slopes is not None:
        pointer = slopes.data + chunk.segment.to(tl.int64) * (slopes.row_strides[0] // 4)
        return tl.load(pointer + head.to(tl.int64) * slopes.channel_stride, chunk.segment < segments, other=0.0)


@triton.jit
def scale_left(scale, softcap, slopes, row_bias):
    """The factor that the softmax must still give to what `scores_of` returns."""
    if (softcap is not None) or ((slopes is not None) or (row_bias is not None)):
        scale = tl.full((), 1.0, tl.float32)
    return scale


@triton.jit
def _tanh(x, IS_FLOAT32: tl.constexpr):
    """tanh and its derivative, as sinh / cosh, which cancels nowhere. NVIDIA's own has 11 bits, too few for a score."""
    x = tl.clamp(x, -_SATURATED, _SATURATED, propagate_nan=tl.PropagateNan.ALL)
    square = x * x
    series = tl.fma(square, _SINH[0], _SINH[1])
    for i in tl.static_range(2, 7):
        series = tl.fma(series, square, _SINH[i])
    sinh = x * series
    sech = tl.rsqrt(tl.fma(sinh, sinh, 1.0))
    tanh, derivative = sinh * sech, sech * sech
    if IS_FLOAT32:  # The two squares must sum to 1, and a step of Newton's method takes out the error of `rsqrt`.
        tanh = tl.fma(0.5 * tanh, tl.fma(-tanh, tanh, 1.0) - derivative, tanh)
    return tanh, derivative


@triton.jit
def scores_of(own, other, change, chunk, visited, bias, PRECISION: tl.constexpr):
    """The scores of the chunk's rows against the other side's block at `visited`, and the derivative of the cap.

    `bias` is None, or a patch's, which has two dimensions for the keys. Nothing is masked yet.
    """
    scores, derivative = inner_products(own, other, PRECISION), 1.0
    if change.softcap is not None:
        # An infinite ratio would make NaN of a product of zero.
        ratio = tl.clamp(tl.div_rn(change.scale, change.softcap), -_LARGEST, _LARGEST)
        tanh, derivative = _tanh(scores * ratio, own[0].dtype == tl.float32)
        scores = tanh * change.softcap
    elif change.slope is not None:
        scores *= change.scale
    elif bias is not None:
        scores = tl.reshape(tl.fma(tl.reshape(scores, bias.shape), change.scale, bias), scores.shape)
    if change.slope is not None:
        # Counted from `visited`, the nearby places are exact in float32 however long the pack is.
        aligned = (chunk.first + chunk.diagonal - visited + tl.arange(0, scores.shape[0])).to(tl.float32)
        distances = tl.abs(aligned[:, None] - tl.arange(0, scores.shape[1]).to(tl.float32)[None, :])
        scores = tl.fma(distances, -change.slope, scores)
    return scores, derivative


@triton.jit
def masked(scores, chunk, visited, grid, WIDTH: tl.constexpr):
    """-inf wherever a query of the chunk does not see a key of the block, or of the patch, at `visited`."""
    if grid.row_bias is None:
        scores = hide_unseen(scores, chunk, visited)
    else:
        scores = hide_past_the_end(scores, grid, visited, chunk.visit_end, WIDTH)
    return scores
