"""Attention forward, with or without rotary, in two launches.

Short and long segments want different kernels. Unless the host knows the lengths, both run, and each skips
the other's segments.

- A short segment is bound by memory. It is read once, rotated in registers and done in one step.
- A long one is bound by matrix products, and reads each key many times. The first launch writes its q and k
  out rotated, so that the loop of the second feeds keys straight to the tensor cores.
"""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from vitops.kernels.calls import AttentionCall, RotaryAttentionCall
from vitops.kernels.known_offsets import bounds
from vitops.kernels.triton.chunks import Side, chunk_at, hide_unseen, result_rows, tile_of_program, whole_blocks
from vitops.kernels.triton.grid import (
    Grid,
    bands_of,
    column_slice,
    is_one_patch,
    keys_at,
    patch_bias,
    step_of,
    strip_count,
)
from vitops.kernels.triton.launch import (
    PACK_ARGUMENTS,
    TRITON,
    Launch,
    launch_all,
    offsets_of,
    pack_arguments,
    precision,
    score_arguments,
    score_tensors,
    sign_and_scale,
    tile_architecture,
    tiles_for,
)
from vitops.kernels.triton.pieces import (
    View,
    add_weighted,
    load,
    only_if,
    rows_after,
    rows_at,
    scaled,
    spans_of,
    store,
    view_of,
    zeroed_unless,
    zeros,
)
from vitops.kernels.triton.rotary import rotary_spans, rotate
from vitops.kernels.triton.scores import LOG2_E, Change, masked, scale_left, scores_of, slope_at
from vitops.meta.attention import attention_outputs
from vitops.meta.rotary import rotary_outputs

# The running maximum starts here: from -inf, a row that has seen no key yet would give NaN.
_LOWEST = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)  # the lowest float32, which masks often hold
_EDGE_BLOCK = 32  # with more keys, the masks of an edge would spill registers
# In half precision, `long` fuses softmax's scale with its subtraction. Past scores this large it rounds the scale to a
# power of two, which makes the product exact.
_COARSE = tl.constexpr(2.0**22)
_EXPONENT = tl.constexpr(0x7F800000)
# From triton 3.9 a fence parts the products with v's two pieces. While the first is in flight, ptxas gives the second a
# copy of the weights, and `long` spills on sm_90. So the narrow product is finished before the wide one starts.
_NARROW_PIECE_FIRST = tl.constexpr(TRITON >= "3.9")


@triton.jit
def _softmax_terms(scores, peak, scale):
    """The new row maximum, and exp(scale * (scores - maximum)). Subtracting first is exact near the maximum."""
    peak = tl.maximum(peak, tl.max(scores, 1))
    return peak, tl.exp2((scores - peak[:, None]) * (scale * LOG2_E))


@triton.jit
def _fused_softmax_terms(scores, peak, scale):
    """As `_softmax_terms`, in one instruction less a score. It adds an error of half a last place of the maximum."""
    peak, factor = tl.maximum(peak, tl.max(scores, 1)), scale * LOG2_E
    # Where that would reach whole powers of two, scores are too coarse to weigh, and an exact product matters more.
    power_of_two = (tl.cast(factor, tl.int32, bitcast=True) & _EXPONENT).to(tl.float32, bitcast=True)
    factors = tl.where(tl.abs(peak * factor) < _COARSE, factor, power_of_two)
    shifts = -tl.maximum(peak * factors, _LOWEST)
    return peak, tl.exp2(tl.fma(scores, factors[:, None], shifts[:, None]))


@triton.jit
def _step(weighted, peak, total, scores, v_rows, scale, V_SPANS: tl.constexpr, PRECISION: tl.constexpr):
    """The running softmax, after one more block of keys."""
    if v_rows[0].dtype.element_ty == tl.float32:
        new_peak, terms = _softmax_terms(scores, peak, scale)
    else:
        new_peak, terms = _fused_softmax_terms(scores, peak, scale)
    decay = tl.exp2((peak - new_peak) * (scale * LOG2_E))
    total = total * decay + tl.sum(terms, 1)
    if _NARROW_PIECE_FIRST and len(V_SPANS) == 2 and V_SPANS[1][1] == 16:
        wide, narrow = load(v_rows, V_SPANS)
        product = tl.dot(terms.to(narrow.dtype), narrow, input_precision=PRECISION)
        last = (tl.fma(weighted[1], decay[:, None], product),)  # Triton would fold a plain sum into the product
        weighted = add_weighted(scaled((weighted[0],), decay), terms, (wide,), PRECISION) + last
    else:
        weighted = add_weighted(scaled(weighted, decay), terms, load(v_rows, V_SPANS), PRECISION)
    return weighted, new_peak, total


@triton.jit
def _store_results(out, lse, weighted, peak, total, chunk, head, tokens, scale, grid, V_SPANS: tl.constexpr):
    rows = result_rows(chunk, peak.shape[0])
    inside, seeing = rows < chunk.end, rows >= chunk.first_seeing
    if grid.row_bias is not None:
        seeing &= ~(total == 0)  # A table may hide every key. A total of NaN must still show.
    total = tl.where(inside & seeing, total, 1.0)
    store(rows_at(out, (rows, head), inside), V_SPANS, zeroed_unless(scaled(weighted, 1 / total), seeing))
    row_lse = tl.where(seeing, peak * scale + tl.log(total), float("-inf"))
    tl.store(lse + head.to(tl.int64) * tokens + rows, row_lse, inside)


@triton.jit(do_not_specialize=PACK_ARGUMENTS)
def short_kernel(
    q, k, v, out, lse, cos, sin, rotated_q, rotated_k,
    cu_seqlens, cu_seqlens_k, segments, tokens, keys, left, right, heads, group, scale,
    softcap, slopes, row_bias, column_bias, grid_rows, grid_columns, WIDTH: tl.constexpr,
    SPANS: tl.constexpr, V_SPANS: tl.constexpr, TABLE_SPANS: tl.constexpr, INTERLEAVED: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A grid must be one patch."""
    grid, factor = Grid(row_bias, column_bias, grid_rows, grid_columns), scale_left(scale, softcap, slopes, row_bias)
    query_side, key_side = Side(cu_seqlens, tokens, left), Side(cu_seqlens_k, keys, right)
    row, tile_end, head, segment, count = tile_of_program(query_side, heads, segments, BLOCK)
    for _ in tl.range(count, num_stages=1, disable_licm=True):
        chunk = chunk_at(row, tile_end, query_side, key_side, segment, segments, BLOCK)
        is_short = chunk.segment_size <= BLOCK
        if (chunk.first < chunk.end) & (is_short | (cos is not None)):
            rows = chunk.first + tl.arange(0, BLOCK)
            inside = rows < chunk.end
            if cos is None:
                key_rows, key_inside = keys_at(grid, chunk.visit_first, chunk.visit_end, 0, BLOCK, WIDTH)
            else:  # queries and keys share their offsets, and so their rows of the tables
                key_rows, key_inside = rows, inside
            queries = load(rows_at(q, (rows, head), inside), SPANS)
            keys_ = load(rows_at(k, (key_rows, head // group), key_inside), SPANS)
            values = load(rows_at(v, (key_rows, head // group), only_if(is_short, key_inside)), V_SPANS)
            if cos is not None:
                cos_pieces = load(rows_at(cos, (rows,), inside), TABLE_SPANS)
                sin_pieces = load(rows_at(sin, (rows,), inside), TABLE_SPANS)
                # False only past the last offset. Without a branch here, Triton moves the rotation into the
                # layout of the matrix product, where before sm_90 every warp rotates every key, and spills.
                if chunk.first_seeing < chunk.end:
                    queries = rotate(queries, cos_pieces, sin_pieces, INTERLEAVED, False)
                    keys_ = rotate(keys_, cos_pieces, sin_pieces, INTERLEAVED, False)
            if is_short:
                change = Change(scale, softcap, slope_at(slopes, chunk, head, segments))
                by_column = column_slice(grid, rows, head, inside, 0, WIDTH)
                bias = patch_bias(grid, rows, head, inside, by_column, 0, BLOCK, False)
                scores = scores_of(queries, keys_, change, chunk, chunk.visit_first, bias, PRECISION)[0]
                scores = masked(scores, chunk, chunk.visit_first, grid, WIDTH)
                peak, terms = _softmax_terms(scores, _LOWEST, factor)
                weighted = add_weighted(zeros(BLOCK, V_SPANS), terms, values, PRECISION)
                _store_results(out, lse, weighted, peak, tl.sum(terms, 1), chunk, head, tokens, factor, grid, V_SPANS)
            elif cos is not None:
                store(rows_at(rotated_q, (rows, head), inside), SPANS, queries)
                store(rows_at(rotated_k, (rows, head // group), only_if(head % group == 0, inside)), SPANS, keys_)
        row, segment = chunk.segment_end, chunk.segment + 1


@triton.jit
def _over_blocks(
    state, queries, k, v, k_head, chunk, change, scale,
    SPANS: tl.constexpr, V_SPANS: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, EDGE_BLOCK: tl.constexpr,
):  # fmt: skip
    """The running softmax after all the keys that the chunk sees, taken in their order."""
    weighted, peak, total = state
    # The blocks that every row sees whole need no mask, and their addresses differ by a constant.
    whole_first, whole_end = whole_blocks(chunk, BLOCK)
    first_rows = whole_first + tl.arange(0, BLOCK)
    k_rows, v_rows = rows_at(k, (first_rows, k_head), None), rows_at(v, (first_rows, k_head), None)
    for ahead in tl.range(0, whole_end - whole_first, BLOCK):
        keys = load(rows_after(k, k_rows, ahead), SPANS)
        scores = scores_of(queries, keys, change, chunk, whole_first + ahead, None, PRECISION)[0]
        weighted, peak, total = _step(
            weighted, peak, total, scores, rows_after(v, v_rows, ahead), scale, V_SPANS, PRECISION
        )
    skipped = whole_end - whole_first
    for edge in tl.range(chunk.visit_first, chunk.visit_end - skipped, EDGE_BLOCK, num_stages=1, disable_licm=True):
        visited = tl.where(edge < whole_first, edge, edge + skipped)
        key_rows = visited + tl.arange(0, EDGE_BLOCK)
        key_inside = key_rows < chunk.visit_end
        edge_keys = load(rows_at(k, (key_rows, k_head), key_inside), SPANS)
        scores = hide_unseen(scores_of(queries, edge_keys, change, chunk, visited, None, PRECISION)[0], chunk, visited)
        edge_rows = rows_at(v, (key_rows, k_head), key_inside)
        weighted, peak, total = _step(weighted, peak, total, scores, edge_rows, scale, V_SPANS, PRECISION)
    return weighted, peak, total


@triton.jit
def _over_patches(
    state, queries, k, v, k_head, chunk, change, scale, grid, rows, head,
    SPANS: tl.constexpr, V_SPANS: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """As `_over_blocks`, down each strip of a grid. Only a patch that runs past the segment's end needs a mask."""
    weighted, peak, total = state
    inside, end = rows < chunk.end, chunk.visit_end
    for strip in tl.range(strip_count(grid, end - chunk.visit_first, WIDTH), num_stages=1, disable_licm=True):
        by_column = column_slice(grid, rows, head, inside, strip, WIDTH)
        top = chunk.visit_first + strip * WIDTH
        whole, bands = bands_of(grid, top, end, BLOCK, WIDTH)
        for EDGE in tl.static_range(2):
            for band in tl.range(
                whole if EDGE else 0, bands if EDGE else whole, num_stages=1 if EDGE else None, disable_licm=EDGE == 1
            ):
                visited = top + band * step_of(grid, BLOCK, WIDTH)
                key_rows, key_inside = keys_at(grid, visited, end, strip, BLOCK, WIDTH)
                keys = load(rows_at(k, (key_rows, k_head), key_inside), SPANS)
                bias = patch_bias(grid, rows, head, inside, by_column, band, BLOCK, False)
                scores = scores_of(queries, keys, change, chunk, visited, bias, PRECISION)[0]
                if EDGE:
                    scores = masked(scores, chunk, visited, grid, WIDTH)
                v_rows = rows_at(v, (key_rows, k_head), key_inside)
                weighted, peak, total = _step(weighted, peak, total, scores, v_rows, scale, V_SPANS, PRECISION)
    return weighted, peak, total


@triton.jit(do_not_specialize=PACK_ARGUMENTS)
def long_kernel(
    q, k, v, out, lse,
    cu_seqlens, cu_seqlens_k, segments, tokens, keys, left, right, heads, group, scale,
    softcap, slopes, row_bias, column_bias, grid_rows, grid_columns, WIDTH: tl.constexpr,
    SPANS: tl.constexpr, V_SPANS: tl.constexpr, PRECISION: tl.constexpr,
    SHORT: tl.constexpr, BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, EDGE_BLOCK: tl.constexpr,
):  # fmt: skip
    grid, factor = Grid(row_bias, column_bias, grid_rows, grid_columns), scale_left(scale, softcap, slopes, row_bias)
    query_side, key_side = Side(cu_seqlens, tokens, left), Side(cu_seqlens_k, keys, right)
    row, tile_end, head, segment, count = tile_of_program(query_side, heads, segments, BLOCK)
    for _ in tl.range(count, num_stages=1, disable_licm=True):
        chunk = chunk_at(row, tile_end, query_side, key_side, segment, segments, BLOCK)
        if (chunk.first < chunk.end) & (chunk.segment_size > SHORT):
            rows = chunk.first + tl.arange(0, BLOCK)
            queries = load(rows_at(q, (rows, head), rows < chunk.end), SPANS)
            state = zeros(BLOCK, V_SPANS), tl.full((BLOCK,), _LOWEST, tl.float32), tl.full((BLOCK,), 0.0, tl.float32)
            change = Change(scale, softcap, slope_at(slopes, chunk, head, segments))
            if row_bias is None:
                weighted, peak, total = _over_blocks(
                    state, queries, k, v, head // group, chunk, change, factor,
                    SPANS, V_SPANS, PRECISION, KEY_BLOCK, EDGE_BLOCK,
                )  # fmt: skip
            else:
                weighted, peak, total = _over_patches(
                    state, queries, k, v, head // group, chunk, change, factor, grid, rows, head,
                    SPANS, V_SPANS, PRECISION, KEY_BLOCK, WIDTH,
                )  # fmt: skip
            _store_results(out, lse, weighted, peak, total, chunk, head, tokens, factor, grid, V_SPANS)
        row, segment = chunk.segment_end, chunk.segment + 1


def run(call: AttentionCall) -> tuple[Tensor, Tensor]:
    q, k = call.q, call.k
    out, lse = attention_outputs(q, call.v)
    sign, scale = sign_and_scale(call)
    short, long, *_ = tiles_for(call)
    changes = score_tensors(call)
    # The short kernel takes one step, so it has no use where a grid is more than one patch.
    has_one_step = call.row_bias is None or is_one_patch(changes[0].shape[2], changes[1].shape[2], short.rows)
    limit = short.rows if has_one_step else 0
    has_short, has_long = has_one_step, True
    if call.cu_seqlens_k is call.cu_seqlens and (found := bounds(call.cu_seqlens)) and found.end == q.shape[0]:
        has_short, has_long = has_one_step and found.shortest <= limit, found.longest > limit
    rotary: tuple[Tensor, ...] = ()
    interleaved = False
    if isinstance(call, RotaryAttentionCall) and call.cos.shape[1]:
        scratch = rotary_outputs((q, k)) if has_long else ()
        rotary, interleaved, has_short = (call.cos, call.sin, *scratch), call.interleaved, True
    tensors = q if sign == 1 else q * sign, k, call.v, out, lse, *rotary, *changes, *offsets_of(call)
    options = (
        len(rotary), len(changes), interleaved, call.window, scale, call.softcap, precision(call),
        short if has_short else None, long if has_long else None, limit,
    )  # fmt: skip
    launch_all(_launches, tensors, options)
    return out, lse


def _launches(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Iterator[Launch]:
    *tensors, options = rest
    rotary_count, change_count, interleaved, window, scale, softcap, dot_precision, short, long, limit = options
    tokens, heads, size = q.shape
    changes, offsets = tensors[rotary_count:][:change_count], tensors[rotary_count + change_count :]
    pack, spans, v_spans = pack_arguments(q, k, offsets, window), spans_of(0, size), spans_of(0, v.shape[2])
    rotary: list[View | None] = [None] * 4
    long_q, long_k, head_layout = q, k, (spans, v_spans, (), False)
    if rotary_count:
        cos, sin, *scratch = tensors[:rotary_count]
        long_q, long_k = scratch or (q, k)  # with no long segment, nothing is written there
        rotary = [view_of(x) for x in (cos, sin, long_q, long_k)]
        head_layout = rotary_spans(size, cos.shape[1], interleaved), v_spans, spans_of(0, cos.shape[1]), interleaved
    if short:
        scoring = scale, *score_arguments(softcap, changes, short.rows)
        constants = *head_layout, dot_precision, short.rows
        arguments = *map(view_of, (q, k, v, out)), lse, *rotary, *pack, *scoring, *constants
        yield Launch(short_kernel, -(-tokens // short.rows) * heads, short, arguments)
    if long:
        scoring = scale, *score_arguments(softcap, changes, long.visited)
        constants = spans, v_spans, dot_precision, limit, long.rows, long.visited, min(long.visited, _EDGE_BLOCK)
        arguments = *map(view_of, (long_q, long_k, v, out)), lse, *pack, *scoring, *constants
        saves_registers = tile_architecture(q.device) == "sm_90"  # where its tile takes all that a thread may have
        yield Launch(long_kernel, -(-tokens // long.rows) * heads, long, arguments, saves_registers)
