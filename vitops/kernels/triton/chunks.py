"""Which rows a program works on.

Each segment is cut into chunks of BLOCK rows, counted from its own first row. Program t owns the chunks
that start in rows [t * BLOCK, (t + 1) * BLOCK). So the grid depends on T alone, a window that straddles
two tiles is still done once, and no tile of a matrix product holds two segments.

The rows past the last offset are one more segment, which sees nothing. Offsets may hold anything: each
is clamped before it is used.

A program owns queries and visits keys, or, for the gradients of k and v, the other way round.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# Offsets probed in each round of a search. One warp holds them all, so counting them needs no barrier.
_PROBES = tl.constexpr(32)


class Side(NamedTuple):
    """The queries or the keys of a pack."""

    offsets: Any
    tokens: Any
    reach: Any  # how far a row of this side may lie after the one that lines up with its partner


class Chunk(NamedTuple):
    segment: Any
    segment_start: Any
    segment_end: Any
    segment_size: Any  # of the longer side
    first: Any  # its rows are [first, end): none, if no chunk of this segment starts in the tile
    end: Any
    first_seeing: Any  # rows before this one see nothing
    visit_first: Any  # the rows of the other side that it sees are [visit_first, visit_end)
    visit_end: Any
    low: Any  # row r sees row c of the other side if low <= c - r <= high
    high: Any
    diagonal: Any  # Row r lines up with row r + diagonal of the other side.


@triton.jit
def _offset(side, index, segments):
    """Offset `index`, where the one after the last is the token count."""
    value = tl.load(side.offsets + index, index <= segments, other=side.tokens)
    return tl.minimum(tl.maximum(value, 0), side.tokens).to(tl.int32)


@triton.jit
def _search(row, side, lowest, segments):
    """The last segment from `lowest` on that starts at or before `row`. Most often that is `lowest`."""
    found = tl.minimum(lowest, segments)
    candidates = tl.where(_offset(side, found + 1, segments) > row, 1, segments + 1 - found)
    while candidates > 1:
        step = (candidates + (_PROBES - 1)) // _PROBES
        ahead = step * tl.arange(0, _PROBES)
        probed = (ahead > 0) & (ahead < candidates)
        starts = tl.load(side.offsets + found + ahead, probed, other=0)
        skipped = step * tl.sum((probed & (starts <= row)).to(tl.int32))
        found += skipped
        candidates = tl.minimum(step, candidates - skipped)
    return found


@triton.jit
def _segment_at(row, side, lowest, segments):
    """The segment that holds `row`, and its bounds. Whatever the offsets are, `start <= row < end`."""
    segment = _search(row, side, lowest, segments)
    start, end = _offset(side, segment, segments), _offset(side, segment + 1, segments)
    return segment, tl.minimum(start, row), tl.maximum(end, row + 1)


@triton.jit
def tile_of_program(side, heads, segments, BLOCK: tl.constexpr):
    """Its first row, its end, its head, its first segment, and how many segments have rows in it.

    That count lets a kernel walk them with `tl.range(count, disable_licm=True)`. Out of a plain loop the
    compiler hoists every address, which costs 30 to 80 registers, though most tiles take one turn or two.
    """
    first_row = tl.program_id(0) // heads * BLOCK  # heads vary fastest, as they share cache lines and tables
    tile_end = tl.minimum(first_row + BLOCK, side.tokens)
    row, lowest, first_segment, count = first_row, 0, 0, 0
    while row < tile_end:
        segment, _, row = _segment_at(row, side, lowest, segments)
        first_segment = tl.where(count == 0, segment, first_segment)
        lowest, count = segment + 1, count + 1
    return first_row, tile_end, tl.program_id(0) % heads, first_segment, count


@triton.jit
def chunk_at(row, tile_end, own, other, lowest_segment, segments, BLOCK: tl.constexpr):
    """The chunk of `row`'s segment that starts in [row, tile_end)."""
    segment, start, end = _segment_at(row, own, lowest_segment, segments)
    other_end = _offset(other, segment + 1, segments)
    other_start = tl.where(segment < segments, _offset(other, segment, segments), other_end)

    first = start + (row - start + (BLOCK - 1)) // BLOCK * BLOCK
    chunk_end = tl.where(first < tile_end, tl.minimum(first + BLOCK, end), first)
    low = other_end - end - own.reach
    high = other_end - end + other.reach
    first_seeing = tl.where(other_start < other_end, tl.maximum(first, other_start - high), chunk_end)
    visit_first = tl.maximum(other_start, first_seeing + low)
    visit_end = tl.where(first_seeing < chunk_end, tl.minimum(other_end, chunk_end + high), visit_first)
    size = tl.maximum(end - start, other_end - other_start)
    return Chunk(
        segment, start, end, size, first, chunk_end, first_seeing, visit_first, visit_end, low, high, other_end - end
    )


@triton.jit
def result_rows(chunk, BLOCK: tl.constexpr):
    """The chunk's rows. In 64 bits they are not those it was loaded by, which so need no registers in the loop."""
    return chunk.first.to(tl.int64) + tl.arange(0, BLOCK)


@triton.jit
def whole_blocks(chunk, BLOCK: tl.constexpr):
    """The range of those blocks of the other side, counted from `visit_first`, that every row sees whole."""
    span = chunk.visit_end - chunk.visit_first
    before = tl.minimum(tl.maximum(chunk.end - 1 + chunk.low - chunk.visit_first, 0), span)
    first = chunk.visit_first + (before + (BLOCK - 1)) // BLOCK * BLOCK
    seen = tl.minimum(chunk.visit_end, chunk.first + chunk.high + 1) - first
    return first, first + tl.maximum(seen, 0) // BLOCK * BLOCK


@triton.jit
def hide_unseen(scores, chunk, visited):
    """-inf wherever a row of the chunk does not see the row of the other side, counted from `visited`."""
    ROWS: tl.constexpr = scores.shape[0]
    COLUMNS: tl.constexpr = scores.shape[1]
    # Most blocks of a long segment are seen whole, and skip the comparisons.
    past_the_right = visited + COLUMNS > tl.minimum(chunk.visit_end, chunk.first + chunk.high + 1)
    on_an_edge = past_the_right | (visited < chunk.end - 1 + chunk.low)
    masked = scores
    if on_an_edge:
        rows = chunk.first + tl.arange(0, ROWS)[:, None]
        lowest = tl.maximum(rows + chunk.low, visited)
        count = tl.maximum(tl.minimum(rows + chunk.high + 1, chunk.visit_end) - lowest, 0)
        # Unsigned, so that one comparison tests both ends.
        seen = (tl.arange(0, COLUMNS)[None, :] + (visited - lowest)).to(tl.uint32) < count.to(tl.uint32)
        masked = tl.where(seen, scores, float("-inf"))
    # This compiles to nothing. Triton cannot see through the `if` that one product feeds the next, and
    # would split a row of scores between warps.
    return tl.where(on_an_edge, masked, scores)
