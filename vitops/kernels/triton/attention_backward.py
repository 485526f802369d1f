"""Attention backward, in two launches: one owns queries, the other keys.

Each element of a gradient is summed by one program in a fixed order, with no atomics, so results repeat
bit for bit. The price is that both launches compute the scores: seven matrix products in place of five.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vitops.kernels.calls import AttentionBackwardCall, tables_of
from vitops.kernels.triton.chunks import Side, chunk_at, hide_unseen, result_rows, tile_of_program
from vitops.kernels.triton.grid import (
    Grid,
    add_table_gradients,
    column_slice,
    finish_strip,
    keys_at,
    patch_at,
    patch_bias,
    patches_of,
    step_of,
    strip_count,
)
from vitops.kernels.triton.launch import (
    PACK_ARGUMENTS,
    Launch,
    launch_all,
    offsets_of,
    pack_arguments,
    precision,
    score_arguments,
    score_tensors,
    sign_and_scale,
    tiles_for,
)
from vitops.kernels.triton.pieces import (
    add_weighted,
    inner_products,
    load,
    only_if,
    rows_at,
    scaled,
    spans_of,
    store,
    view_of,
    zeroed_unless,
    zeros,
)
from vitops.kernels.triton.scores import LOG2_E, Change, masked, scale_left, scores_of, slope_at
from vitops.meta.attention import attention_gradients


@triton.jit
def _weights(scores, lse, scale):
    # lse is subtracted as it was stored, in natural units: converting it first would round it again.
    return tl.exp2((scores * scale - lse) * LOG2_E)


@triton.jit
def _row_terms_at(row_terms, rows):
    # Side by side they take one aligned load. As two vectors, Triton 3.6 has every thread fetch all of both.
    return row_terms + 2 * rows[:, None] + tl.arange(0, 2)[None, :]


@triton.jit
def _store_gradient(grad, total, factor, rows, inside, first_seeing, head, SPANS: tl.constexpr):
    total = scaled(total, tl.full(rows.shape, factor, tl.float32))
    store(rows_at(grad, (rows, head), inside), SPANS, zeroed_unless(total, rows >= first_seeing))


@triton.jit(do_not_specialize=PACK_ARGUMENTS)
def grad_q_kernel(
    q, k, v, out, grad_out, grad_q, lse, grad_lse, row_sums, column_sums, row_terms, corrections,
    cu_seqlens, cu_seqlens_k, segments, tokens, keys, left, right, heads, group, scale, signed_scale,
    softcap, slopes, row_bias, column_bias, grid_rows, grid_columns, WIDTH: tl.constexpr,
    SPANS: tl.constexpr, V_SPANS: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
):  # fmt: skip
    """Also writes `row_terms`, `[H, T, 2]`: each row's lse, and what the softmax's derivative subtracts from it.

    The gradients of a grid's tables, less the corrections, go to `row_sums` and `column_sums`, which start as zeros.
    """
    grid, factor = Grid(row_bias, column_bias, grid_rows, grid_columns), scale_left(scale, softcap, slopes, row_bias)
    query_side, key_side = Side(cu_seqlens, tokens, left), Side(cu_seqlens_k, keys, right)
    row, tile_end, head, segment, count = tile_of_program(query_side, heads, segments, BLOCK)
    head_start = head.to(tl.int64) * tokens
    for _ in tl.range(count, num_stages=1, disable_licm=True):
        chunk = chunk_at(row, tile_end, query_side, key_side, segment, segments, BLOCK)
        if chunk.first < chunk.end:
            rows = chunk.first + tl.arange(0, BLOCK)
            seeing = (rows >= chunk.first_seeing) & (rows < chunk.end)
            if row_bias is not None:  # A table may hide every key of a row.
                seeing &= ~(tl.load(lse + head_start + rows, seeing, other=0.0) == float("-inf"))
            queries = load(rows_at(q, (rows, head), seeing), SPANS)
            upstream = load(rows_at(grad_out, (rows, head), seeing), V_SPANS)
            # With every key in one block the row term comes from the weights themselves, more exactly than
            # from the rounded `out`, which is then not read.
            length = chunk.visit_end - chunk.visit_first
            strips, step = strip_count(grid, length, WIDTH), step_of(grid, KEY_BLOCK, WIDTH)
            one_step = (length <= step) & (strips == 1)
            outputs = load(rows_at(out, (rows, head), only_if(~one_step, seeing)), V_SPANS)
            row_lse = tl.load(lse + head_start + rows, seeing, other=float("inf"))
            row_term = tl.full((BLOCK,), 0.0, tl.float32)
            for i in tl.static_range(len(V_SPANS)):
                row_term += tl.sum(upstream[i].to(tl.float32) * outputs[i].to(tl.float32), 1)
            if grad_lse is not None:
                row_term -= tl.load(grad_lse + head_start + rows, seeing, other=0.0)

            total = zeros(BLOCK, SPANS)
            weight_sum = tl.full((BLOCK,), 0.0, tl.float32)
            change = Change(scale, softcap, slope_at(slopes, chunk, head, segments))
            for strip in tl.range(strips, num_stages=1, disable_licm=True):
                by_column = column_slice(grid, rows, head, seeing, strip, WIDTH)
                column_total = tl.full((BLOCK, WIDTH), 0.0, tl.float32)
                band = 0
                for visited in range(chunk.visit_first + strip * WIDTH, chunk.visit_end, step):
                    key_rows, key_inside = keys_at(grid, visited, chunk.visit_end, strip, KEY_BLOCK, WIDTH)
                    keys_ = load(rows_at(k, (key_rows, head // group), key_inside), SPANS)
                    values = load(rows_at(v, (key_rows, head // group), key_inside), V_SPANS)
                    bias = patch_bias(grid, rows, head, seeing, by_column, band, KEY_BLOCK, False)
                    scores, derivative = scores_of(queries, keys_, change, chunk, visited, bias, PRECISION)
                    weights = _weights(masked(scores, chunk, visited, grid, WIDTH), row_lse[:, None], factor)
                    grad_weights = inner_products(upstream, values, PRECISION)
                    if corrections is not None:
                        weight_sum += tl.sum(weights, 1)
                    if one_step:
                        row_term += tl.sum(weights * grad_weights, 1) / tl.where(seeing, tl.sum(weights, 1), 1.0)
                    grad_scores = weights * (grad_weights - row_term[:, None])
                    if row_bias is not None:
                        column_total = add_table_gradients(
                            column_total, row_sums, grad_scores, grid, rows, head, seeing, band
                        )
                        band += 1
                    grad_products = grad_scores * derivative
                    total = add_weighted(total, grad_products, keys_, PRECISION)
                    if softcap is not None and keys_[0].dtype != tl.float32:
                        # Scores that need a cap come from keys with a large common part, which magnifies the rounding
                        # of `grad_products`. Beside the tanh, a product for what was rounded off costs little.
                        rest = grad_products - grad_products.to(keys_[0].dtype).to(tl.float32)
                        total = add_weighted(total, rest, keys_, PRECISION)
                if row_bias is not None:
                    finish_strip(column_sums, column_total, grid, rows, head, seeing, strip)
            results = result_rows(chunk, BLOCK)
            # One at a time: for RDNA, triton 3.5 cannot compile a join of the two.
            tl.store(row_terms + 2 * (head_start + results), row_lse, results < chunk.end)
            tl.store(row_terms + 2 * (head_start + results) + 1, row_term, results < chunk.end)
            if corrections is not None:
                correction = 1 / tl.where(seeing, weight_sum, 1.0)
                tl.store(corrections + head_start + results, correction, results < chunk.end)
                total = scaled(total, correction)
            _store_gradient(grad_q, total, signed_scale, results, results < chunk.end, chunk.first_seeing, head, SPANS)
        row, segment = chunk.segment_end, chunk.segment + 1


@triton.jit(do_not_specialize=PACK_ARGUMENTS)
def grad_kv_kernel(
    q, k, v, grad_out, grad_k, grad_v, row_terms, corrections,
    cu_seqlens, cu_seqlens_k, segments, tokens, keys, left, right, heads, group, scale,
    softcap, slopes, row_bias, column_bias, grid_rows, grid_columns, WIDTH: tl.constexpr,
    SPANS: tl.constexpr, V_SPANS: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, QUERY_BLOCK: tl.constexpr,
):  # fmt: skip
    """Scores are transposed here, so that the keys that a program owns are the rows of every product."""
    grid, factor = Grid(row_bias, column_bias, grid_rows, grid_columns), scale_left(scale, softcap, slopes, row_bias)
    query_side, key_side = Side(cu_seqlens, tokens, left), Side(cu_seqlens_k, keys, right)
    row, tile_end, k_head, segment, count = tile_of_program(key_side, heads // group, segments, BLOCK)
    for _ in tl.range(count, num_stages=1, disable_licm=True):
        chunk = chunk_at(row, tile_end, key_side, query_side, segment, segments, BLOCK)
        if chunk.first < chunk.end:
            for turn in tl.range(patches_of(grid, chunk, BLOCK, WIDTH), num_stages=1, disable_licm=True):
                first, end, first_seen, strip, band = patch_at(grid, chunk, turn, BLOCK, WIDTH)
                rows, owned = keys_at(grid, first, end, strip, BLOCK, WIDTH)
                seen = (rows >= first_seen) & owned
                keys_ = load(rows_at(k, (rows, k_head), seen), SPANS)
                values = load(rows_at(v, (rows, k_head), seen), V_SPANS)
                k_total, v_total = zeros(BLOCK, SPANS), zeros(BLOCK, V_SPANS)
                for member in tl.range(group, num_stages=1, disable_licm=True):
                    head = k_head * group + member
                    head_start = head.to(tl.int64) * tokens
                    change = Change(scale, softcap, slope_at(slopes, chunk, head, segments))
                    for visited in range(chunk.visit_first, chunk.visit_end, QUERY_BLOCK):
                        query_rows = visited + tl.arange(0, QUERY_BLOCK)
                        inside = query_rows < chunk.visit_end
                        queries = load(rows_at(q, (query_rows, head), inside), SPANS)
                        upstream = load(rows_at(grad_out, (query_rows, head), inside), V_SPANS)
                        terms = tl.load(_row_terms_at(row_terms, head_start + query_rows), inside[:, None], other=0.0)
                        row_lse, row_term = tl.split(terms)
                        by_column = column_slice(grid, query_rows, head, inside, strip, WIDTH)
                        bias = patch_bias(grid, query_rows, head, inside, by_column, band, BLOCK, True)
                        scores, derivative = scores_of(keys_, queries, change, chunk, visited, bias, PRECISION)
                        # A bias hides the queries past the end itself, and a key past the end is not stored.
                        if row_bias is None:
                            scores = hide_unseen(scores, chunk, visited)
                        weights = _weights(scores, row_lse[None, :], factor)
                        if corrections is not None:
                            weights *= tl.load(corrections + head_start + query_rows, inside, other=0.0)[None, :]
                        v_total = add_weighted(v_total, weights, upstream, PRECISION)
                        grad_scores = weights * (inner_products(values, upstream, PRECISION) - row_term[None, :])
                        k_total = add_weighted(k_total, grad_scores * derivative, queries, PRECISION)
                # In 64 bits, as `result_rows` gives them.
                results, stored = keys_at(grid, first.to(tl.int64), end, strip, BLOCK, WIDTH)
                _store_gradient(grad_k, k_total, scale, results, stored, first_seen, k_head, SPANS)
                _store_gradient(grad_v, v_total, 1.0, results, stored, first_seen, k_head, V_SPANS)
        row, segment = chunk.segment_end, chunk.segment + 1


def run(call: AttentionBackwardCall) -> tuple[Tensor, ...]:
    tokens, heads, _ = call.q.shape
    grads = attention_gradients(call.q, call.k, call.v)
    sign, scale = sign_and_scale(call)
    # One number a row: cheaper to copy, in the rare call that has them strided, than to give strides.
    lse = call.lse.contiguous()
    tensors = {
        "q": call.q if sign == 1 else call.q * sign, "k": call.k, "v": call.v,
        "out": call.out, "grad_out": call.grad_out, "grad_q": grads[0], "grad_k": grads[1], "grad_v": grads[2],
        "lse": lse, "row_terms": lse.new_empty((heads, tokens, 2)),
    }  # fmt: skip
    if call.grad_lse is not None:
        tensors["grad_lse"] = call.grad_lse.contiguous()
    # lse is rounded, so a row's weights do not quite sum to 1. Only float32 can tell, and has that corrected.
    if call.dtype == torch.float32:
        tensors["corrections"] = torch.empty_like(lse)
    if tables := tables_of(call):
        # Every strip adds to a row's sum, so that is rounded only at the end.
        tensors |= {"row_sums": lse.new_zeros(tables[0].shape), "column_sums": call.q.new_zeros(tables[1].shape)}
    changes = score_tensors(call)
    options = tuple(tensors), len(changes), call.window, sign, scale, call.softcap, precision(call), tiles_for(call)
    launch_all(_launches, (*tensors.values(), *changes, *offsets_of(call)), options)
    if not tables:
        return grads
    sums = tensors["row_sums"], tensors["column_sums"]
    if "corrections" in tensors:
        return *grads, *[each.mul_(tensors["corrections"].T[:, :, None]) for each in sums]
    return *grads, *[each.to(call.dtype) for each in sums]


def _launches(*given: Any) -> Iterator[Launch]:
    *tensors, (names, change_count, window, sign, scale, softcap, dot_precision, tiles) = given
    named = dict(zip(names, tensors, strict=False))
    changes, offsets = tensors[len(names) :][:change_count], tensors[len(names) + change_count :]
    q, k, v, out, grad_out, grad_q, grad_k, grad_v = map(view_of, tensors[:8])
    (tokens, heads, size), (keys, k_heads, v_size) = q.data.shape, v.data.shape
    shared = named["row_terms"], named.get("corrections"), *pack_arguments(q.data, k.data, offsets, window), scale
    constants = spans_of(0, size), spans_of(0, v_size), dot_precision

    sums = [view_of(named[name]) if name in named else None for name in ("row_sums", "column_sums")]
    tile, own = tiles.grad_q, (out, grad_out, grad_q, named["lse"], named.get("grad_lse"), *sums)
    scoring = score_arguments(softcap, changes, tile.visited)
    arguments = q, k, v, *own, *shared, sign * scale, *scoring, *constants, tile.rows, tile.visited
    yield Launch(grad_q_kernel, -(-tokens // tile.rows) * heads, tile, arguments)
    tile = tiles.grad_kv
    scoring = score_arguments(softcap, changes, tile.rows)
    arguments = q, k, v, grad_out, grad_k, grad_v, *shared, *scoring, *constants, tile.rows, tile.visited
    yield Launch(grad_kv_kernel, -(-keys // tile.rows) * k_heads, tile, arguments)
