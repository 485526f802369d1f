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

LOG2_E = tl.constexpr(log2(e))
# Below this, tanh from an exponential loses its last places to cancellation.
_SMALL = tl.constexpr(0.625)
# tanh(x) / x - 1 in x^10 down to x^2: a minimax fit up to `_SMALL`, where it is off by 4.4e-9.
_SERIES = tl.constexpr((-0.00570498416, 0.0206390847, -0.0537397143, 0.133314422, -0.333332819))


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
def _capped(scores, softcap):
    """`softcap * tanh(scores / softcap)`, and its derivative. NVIDIA's tanh has 11 bits, too few for a cap of 50."""
    inverse = 1 / tl.cast(softcap, tl.float32)
    ratio = scores * inverse
    square = ratio * ratio
    series = square * _SERIES[0] + _SERIES[1]
    for i in tl.static_range(2, 5):
        series = tl.fma(series, square, _SERIES[i])
    size = tl.fma(1 / (tl.exp2(tl.abs(ratio) * (2 * LOG2_E)) + 1), -2 * softcap, softcap)
    capped = tl.where(tl.abs(ratio) < _SMALL, tl.fma(series * square, scores, scores), tl.where(ratio < 0, -size, size))
    tanh = capped * inverse
    return capped, tl.fma(-tanh, tanh, 1.0)


@triton.jit
def _changed(products, change, chunk, visited, bias):
    scores, derivative = products, 1.0
    if change.softcap is not None:
        scores, derivative = _capped(products * change.scale, change.softcap)
    elif change.slope is not None:
        scores = products * change.scale
    elif bias is not None:
        scores = tl.reshape(tl.fma(tl.reshape(products, bias.shape), change.scale, bias), products.shape)
    if change.slope is not None:
        # Counted from `visited`, the nearby places are exact in float32 however long the pack is.
        aligned = (chunk.first + chunk.diagonal - visited + tl.arange(0, products.shape[0])).to(tl.float32)
        distances = tl.abs(aligned[:, None] - tl.arange(0, products.shape[1]).to(tl.float32)[None, :])
        scores = tl.fma(distances, -change.slope, scores)
    return scores, derivative


@triton.jit
def scores_of(products, change, chunk, visited, bias, grid, WIDTH: tl.constexpr, IS_MASKED: tl.constexpr):
    """The scores of the chunk against the other side's block at `visited`, and the derivative of the cap.

    `bias` is None, or a patch's, which has two dimensions for the keys.
    """
    scores, derivative = _changed(products, change, chunk, visited, bias)
    if IS_MASKED:
        if bias is None:
            scores = hide_unseen(scores, chunk, visited)
        else:
            scores = hide_past_the_end(scores, grid, visited, chunk.visit_end, WIDTH)
    return scores, derivative
