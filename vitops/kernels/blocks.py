"""Cut a pack into dense blocks of bounded size, for the backends that are written in PyTorch.

A block holds only queries that see a key, and only keys that one of them sees. So rows past the last
offset and rows that see no key are never read, whatever they hold.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
from einops import rearrange
from torch import Tensor

from vitops.kernels.calls import AttentionCall, checked_offsets
from vitops.kernels.devices import MAX_GRID_SIDE

# Scores in one block, over all heads: 16 MB in float32.
MAX_SCORES = 1 << 22
# Matrix products slow down below this many queries, so a block may pass the bound to reach it.
_MIN_ROWS = 32


@dataclass(frozen=True)
class Span:
    """The same rows of `count` neighbouring segments of equal length."""

    start: int
    count: int
    length: int
    rows: slice

    def of(self, x: Tensor) -> Tensor:
        """A view of `x`, `[T, H, ...]`, as `[count, H, rows, ...]`."""
        run = x[self.start : self.start + self.count * self.length]
        return run.unflatten(0, (self.count, self.length))[:, self.rows].transpose(1, 2)


@dataclass(frozen=True)
class Block:
    queries: Span
    keys: Span
    visible: Tensor | None  # [queries, keys], or None where every query sees every key
    segments: slice  # These are indices into the offsets.


def blocks(call: AttentionCall, unmasked_scores: float | None = None) -> Iterator[Block]:
    """The blocks of `call`. With no mask to store, a kernel may take `unmasked_scores` in one, which may be `inf`."""
    q_offsets, k_offsets = checked_offsets(call)
    scores = unmasked_scores if unmasked_scores and call.window == (-1, -1) else MAX_SCORES
    q_start = k_start = segment = 0
    for (q_length, k_length), run in groupby(zip(_lengths(q_offsets), _lengths(k_offsets), strict=True)):
        count = len(list(run))
        if q_length and k_length:
            rows = max(int(min(scores / (call.q.shape[1] * k_length), q_length * count)), _MIN_ROWS)
            batch = min(max(rows // q_length, 1), MAX_GRID_SIDE)
            for first in range(0, count, batch):
                size = min(batch, count - first)
                for query_rows, key_rows, visible in _row_blocks(q_length, k_length, rows, call):
                    queries = Span(q_start + first * q_length, size, q_length, query_rows)
                    keys = Span(k_start + first * k_length, size, k_length, key_rows)
                    yield Block(queries, keys, visible, slice(segment + first, segment + first + size))
        q_start += count * q_length
        k_start += count * k_length
        segment += count


def are_tiled(call: AttentionCall) -> bool:
    """Whether the blocks hold every query in turn. If none splits a segment, they so hold every key too."""
    lengths, key_lengths = call.lengths, call.lengths_k
    has_no_tail = sum(lengths) == len(call.q) and sum(key_lengths) == len(call.k)
    return call.window == (-1, -1) and has_no_tail and list(map(bool, lengths)) == list(map(bool, key_lengths))


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`[T, H, ...]`, from batches of `[segments, H, rows, ...]`. A lone one that is laid out by row is not copied."""
    rows = [part.transpose(1, 2).flatten(0, 1) for part in parts]
    return (torch.cat(rows) if len(rows) > 1 else rows[0]).contiguous()


def _lengths(offsets: list[int]) -> Iterator[int]:
    return (end - start for start, end in pairwise(offsets))


def _row_blocks(
    q_length: int, k_length: int, rows: int, call: AttentionCall
) -> Iterator[tuple[slice, slice, Tensor | None]]:
    left, right = (q_length + k_length if side < 0 else side for side in call.window)
    shift = k_length - q_length  # query i lines up with key i + shift
    for first in range(max(0, -shift - right), q_length, rows):
        end = min(first + rows, q_length)
        first_key, end_key = max(0, first + shift - left), min(k_length, end + shift + right)
        visible = None
        if first + shift + right < end_key - 1 or end - 1 + shift - left > first_key:
            aligned = rearrange(torch.arange(first + shift, end + shift, device=call.device), "query -> query 1")
            distance = torch.arange(first_key, end_key, device=call.device) - aligned
            visible = (distance >= -left) & (distance <= right)
        yield slice(first, end), slice(first_key, end_key), visible
