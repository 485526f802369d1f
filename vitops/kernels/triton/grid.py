"""Keys in patches of their grid, for a call with a grid's bias.

A block of keys is then HEIGHT rows of WIDTH columns, and its bias is a sum of two narrow slices of the tables, whatever
R and C are. Nothing is gathered, and the tables' gradients are sums along a patch's sides. The patches below one
another are a strip, and share their slice of `column_bias`. Those side by side are a band.

A place outside the tables reads as -inf. That hides a patch's padding, and the keys that a segment has beyond R * C.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vitops.kernels.triton.pieces import rows_at

# With 16 columns a thread holds four values of each table for a query, the fewest. Ties go to the first.
_WIDTHS = (16, 8, 4)


class Grid(NamedTuple):
    """Every field is None in a call that has no tables."""

    row_bias: Any
    column_bias: Any
    rows: Any
    columns: Any


def patch_width(rows: int, columns: int, block: int) -> int:
    """The width with which the fewest patches of `block` keys cover the grid."""
    return min(_WIDTHS, key=lambda width: triton.cdiv(columns, width) * triton.cdiv(rows, block // width))


def is_one_patch(rows: int, columns: int, block: int) -> bool:
    width = patch_width(rows, columns, block)
    return columns <= width and rows <= block // width


@triton.jit
def strip_count(grid, length, WIDTH: tl.constexpr):
    """For a segment of `length` keys. Without a grid they are all one strip."""
    count = 1
    if grid.row_bias is not None:
        count = tl.cdiv(tl.minimum(grid.columns, length), WIDTH)
    return count


@triton.jit
def step_of(grid, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """How many keys lie from the first of one block to the first of the next in its strip."""
    step = BLOCK
    if grid.row_bias is not None:
        step = grid.columns * (BLOCK // WIDTH)
    return step


@triton.jit
def _extent(grid, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """How many keys lie from a patch's first to its last."""
    return (BLOCK // WIDTH - 1) * grid.columns + WIDTH


@triton.jit
def bands_of(grid, top, end, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """How many patches of the strip that starts at key `top` end by `end`, and how many start before it."""
    step = step_of(grid, BLOCK, WIDTH)
    return tl.maximum(end - top - _extent(grid, BLOCK, WIDTH) + step, 0) // step, tl.cdiv(end - top, step)


@triton.jit
def keys_at(grid, first, end, strip, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """The rows of k in the block that starts at `first`, and which of them are keys. With a grid it is a patch."""
    places = tl.arange(0, BLOCK)
    if grid.row_bias is None:
        rows = first + places
        inside = rows < end
    else:
        rows = first + (places // WIDTH * grid.columns + places % WIDTH)
        inside = (rows < end) & (strip * WIDTH + places % WIDTH < grid.columns)
    return rows, inside


@triton.jit
def _shares(grid, chunk, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """The chunk's index in its segment, and how many chunks and strips that has."""
    length = chunk.segment_end - chunk.segment_start
    index = (chunk.first - chunk.segment_start) // BLOCK
    return index, tl.cdiv(length, BLOCK), strip_count(grid, length, WIDTH)


@triton.jit
def patches_of(grid, chunk, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """How many patches a chunk of keys stands for. A segment's patches are dealt out to its chunks in turn."""
    count = 1
    if grid.row_bias is not None:
        index, chunks, strips = _shares(grid, chunk, BLOCK, WIDTH)
        bands = tl.cdiv(chunk.segment_end - chunk.segment_start, step_of(grid, BLOCK, WIDTH))
        count = tl.cdiv(strips * bands - index, chunks)
    return count


@triton.jit
def patch_at(grid, chunk, turn, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    """Its first key, the end of its keys, the first that is seen, its strip and its band. With no grid, the chunk's."""
    first, end, first_seen, strip, band = chunk.first, chunk.end, chunk.first_seeing, 0, 0
    if grid.row_bias is not None:
        index, chunks, strips = _shares(grid, chunk, BLOCK, WIDTH)
        patch = index + turn * chunks
        strip, band, end = patch % strips, patch // strips, chunk.segment_end
        first = chunk.segment_start + band * step_of(grid, BLOCK, WIDTH) + strip * WIDTH
        first_seen = tl.where(chunk.first_seeing < chunk.end, first, end)
    return first, end, first_seen, strip, band


@triton.jit
def _slice_at(table, size, queries, head, inside, first, COUNT: tl.constexpr):
    pointers, channel_stride, mask = rows_at(table, (queries, head), inside)
    places = first + tl.arange(0, COUNT)[None, :]
    return pointers + places.to(tl.int64) * channel_stride, mask & (places < size)


@triton.jit
def _slice(table, size, queries, head, inside, first, COUNT: tl.constexpr):
    pointers, mask = _slice_at(table, size, queries, head, inside, first, COUNT)
    return tl.load(pointers, mask, other=float("-inf")).to(tl.float32)


@triton.jit
def column_slice(grid, queries, head, inside, strip, WIDTH: tl.constexpr):
    """`[queries, WIDTH]`, or None without a grid."""
    if grid.row_bias is not None:
        return _slice(grid.column_bias, grid.columns, queries, head, inside, strip * WIDTH, WIDTH)


@triton.jit
def patch_bias(grid, queries, head, inside, by_column, band, BLOCK: tl.constexpr, KEYS_FIRST: tl.constexpr):
    """`[queries, HEIGHT, WIDTH]` or `[HEIGHT, WIDTH, queries]`, for the patch in `band` of `by_column`'s strip."""
    if grid.row_bias is not None:
        HEIGHT: tl.constexpr = BLOCK // by_column.shape[1]
        by_row = _slice(grid.row_bias, grid.rows, queries, head, inside, band * HEIGHT, HEIGHT)
        if KEYS_FIRST:
            bias = tl.trans(by_row)[:, None, :] + tl.trans(by_column)[None, :, :]
        else:
            bias = by_row[:, :, None] + by_column[:, None, :]
        return bias


@triton.jit
def hide_past_the_end(scores, grid, first, end, WIDTH: tl.constexpr):
    """-inf where the patch that starts at `first` runs past its segment, which may end in the middle of a row."""
    BLOCK: tl.constexpr = scores.shape[1]
    on_an_edge = first + _extent(grid, BLOCK, WIDTH) > end
    masked = scores
    if on_an_edge:
        rows, _ = keys_at(grid, first, end, 0, BLOCK, WIDTH)
        masked = tl.where((rows < end)[None, :], scores, float("-inf"))
    # As in `hide_unseen`, this shows Triton that one product feeds the next.
    return tl.where(on_an_edge, masked, scores)


@triton.jit
def add_table_gradients(column_total, row_sums, grad_scores, grid, queries, head, inside, band):
    """Adds a patch's share to `row_sums`, in memory, and returns the strip's `column_total` with its share."""
    WIDTH: tl.constexpr = column_total.shape[1]
    HEIGHT: tl.constexpr = grad_scores.shape[1] // WIDTH
    by_place = tl.reshape(grad_scores, (grad_scores.shape[0], HEIGHT, WIDTH))
    pointers, mask = _slice_at(row_sums, grid.rows, queries, head, inside, band * HEIGHT, HEIGHT)
    tl.store(pointers, tl.load(pointers, mask, other=0.0) + tl.sum(by_place, 2), mask)
    return column_total + tl.sum(by_place, 1)


@triton.jit
def finish_strip(column_sums, column_total, grid, queries, head, inside, strip):
    WIDTH: tl.constexpr = column_total.shape[1]
    pointers, mask = _slice_at(column_sums, grid.columns, queries, head, inside, strip * WIDTH, WIDTH)
    tl.store(pointers, column_total.to(pointers.dtype.element_ty), mask)
    # In the next strip, another thread may read the row sums that this one wrote.
    tl.debug_barrier()
