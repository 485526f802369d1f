"""A call's segments as a flash kernel needs them, worked out without waiting for the device."""

from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from vitops._internals import torch as internals
from vitops.kernels import devices, known_offsets
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall
from vitops.kernels.known_offsets import Bounds

# The kernels launch enough blocks for the longest segment once per segment, and the spare ones exit. Up to this
# many segments we accept the spare blocks and take T as the longest: then even a wrong hint gives the right result.
FEW_SEGMENTS = 16


@dataclass(frozen=True)
class Segments:
    # Contiguous int32 on q's device, never falling and within the tokens, whatever the caller's held.
    offsets: Tensor
    k_offsets: Tensor
    longest: int  # at least the length of every segment, of queries or of keys
    # [T, 1, 1] and [Tk, 1, 1]: the rows whose results the contract fixes. None where there are known to be none.
    blank_queries: Tensor | None
    blank_keys: Tensor | None  # only for the backward pass
    is_whole: bool  # known to be one segment that holds every row


def known_offsets_of(call: AttentionCall) -> tuple[Bounds | None, Bounds | None]:
    """Of the queries and of the keys."""
    queries = known_offsets.bounds_or_on_host(call.cu_seqlens, call.device)
    if call.cu_seqlens_k is call.cu_seqlens:
        return queries, queries
    return queries, known_offsets.bounds_or_on_host(call.cu_seqlens_k, call.device)


def has_usable_hint(call: AttentionCall) -> bool:
    # With keys of their own, a caller may well mean the longest segment of queries alone.
    return call.cu_seqlens_k is call.cu_seqlens and call.max_seqlen is not None and call.max_seqlen > 0


def segments_of(call: AttentionCall) -> Segments:
    tokens, keys = call.q.shape[0], call.k.shape[0]
    known, known_keys = known_offsets_of(call)
    offsets, longest = _offsets_and_longest(call, call.cu_seqlens, known, tokens)
    has_no_tail = known is not None and known.end == tokens
    if call.cu_seqlens_k is call.cu_seqlens:
        # Every query sees at least itself, so only the tail is blank.
        k_offsets = offsets
        blank_queries = blank_keys = None if has_no_tail else _per_row(_rows(tokens, offsets) >= offsets[-1])
    else:
        k_offsets, longest_keys = _offsets_and_longest(call, call.cu_seqlens_k, known_keys, keys)
        # One bound serves both: version 2 stands in the keys' bound for an open side of a window, which is too
        # little where queries outnumber keys.
        longest = max(longest, longest_keys)
        all_see_a_key = has_no_tail and known_keys is not None and known_keys.shortest > 0 and call.window[1] < 0
        blank_queries = None if all_see_a_key else _unmatched_rows(tokens, offsets, k_offsets, reach=call.window[1])
        is_backward = isinstance(call, AttentionBackwardCall)
        blank_keys = _unmatched_rows(keys, k_offsets, offsets, reach=-1) if is_backward else None
    is_whole = known is not None and known_keys is not None and (known.shortest, known_keys.shortest) == (tokens, keys)
    # With grouped heads, a bound of 1 selects a decoding path that assumes one query in every segment.
    return Segments(offsets, k_offsets, max(longest, 2), blank_queries, blank_keys, is_whole and blank_queries is None)


def _offsets_and_longest(call: AttentionCall, given: Tensor, known: Bounds | None, tokens: int) -> tuple[Tensor, int]:
    if known is not None and known is known_offsets.bounds(given):
        return devices.send(given, call.device), known.longest
    if known is not None:  # on the host, and so already checked
        # A copy of our own, since the caller may change pinned offsets while the transfer is queued.
        offsets = given.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
        return devices.send(offsets, call.device), known.longest
    offsets = given.clamp(0, tokens).to(torch.int32).cummax(0).values
    hint = call.max_seqlen if has_usable_hint(call) else None
    if hint is None or hint >= tokens or len(given) - 1 <= FEW_SEGMENTS:
        return offsets, tokens
    internals.assert_on_device(offsets.diff().max() <= hint, "vitops: max_seqlen is less than the longest segment")
    return offsets, hint


def _unmatched_rows(count: int, offsets: Tensor, other_offsets: Tensor, reach: int) -> Tensor:
    """Rows in the tail, or that find no row of the other side at most `reach` ahead of them; -1 is open."""
    rows = _rows(count, offsets)
    segment = torch.searchsorted(offsets[1:], rows, right=True).clamp_(max=len(offsets) - 2)
    other_length = other_offsets.diff()[segment]
    unmatched = (rows >= offsets[-1]) | (other_length == 0)
    if reach >= 0:  # the last rows of the two sides line up
        unmatched |= offsets[1:][segment] - rows - other_length > reach
    return _per_row(unmatched)


def _rows(count: int, offsets: Tensor) -> Tensor:
    return torch.arange(count, dtype=offsets.dtype, device=offsets.device)


def _per_row(mask: Tensor) -> Tensor:
    return rearrange(mask, "token -> token 1 1")
