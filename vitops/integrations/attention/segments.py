"""A patched model's attention within segments: on our op, or on SDPA itself where the op has no better kernel.

There the op would add the work of lse, which on some devices takes stored scores, as their backward pass does.
"""

from itertools import groupby, pairwise
from typing import Any

from torch import Tensor

from vitops._internals.torch import SDPA
from vitops.integrations.attention import choice, ops
from vitops.integrations.watching import is_compiled, is_readable
from vitops.kernels.blocks import joined
from vitops.kernels.calls import offsets_within
from vitops.ops.attention import varlen_attention
from vitops.ops.autocast import active_dtype, to_active_dtype

# Where SDPA may store its scores, segments share a call up to this many, or as stock's batch does.
_MAX_SCORES = 1 << 24


def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None,
    scale: float | None,
    causal: bool,
    softcap: float | None = None,
    batch: int = 1,
) -> Tensor:
    """As `varlen_attention`. Stock would attend to `batch` segments in one call."""
    if softcap is None and not choice.has_fused_kernel(q, but="sdpa") and _is_as_in_sdpa(causal, key_offsets):
        if is_readable(q):
            return by_runs(q, k, v, offsets, key_offsets, scale, causal, batch)
        # This op's backward pass repeats the forward one, which the kernels that give lse have no need to do.
        if is_compiled() and not choice.has_fused_kernel(q):
            q, k, v = (to_active_dtype(x) for x in (q, k, v))
            return ops.segment_attention(q, k, v, offsets, key_offsets, scale, causal, batch)  # type: ignore[no-any-return]
    return varlen_attention(q, k, v, offsets, key_offsets, scale=scale, causal=causal, softcap=softcap)


def _is_as_in_sdpa(causal: bool, key_offsets: Tensor | None) -> bool:
    """SDPA lines up a causal call's first query and key, where our ops line up the last ones."""
    return not causal or key_offsets is None


def by_runs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    least: int = 1,
) -> Tensor:
    """The kernel of the op `segment_attention`."""
    # The first is asked at run time, so that a graph follows `use_backend`.
    if choice.was_steered() or not _is_as_in_sdpa(causal, key_offsets):
        return varlen_attention(q, k, v, offsets, key_offsets, scale=scale, causal=causal)
    lengths = _lengths("cu_seqlens", offsets, q)
    least = len(lengths) if choice.has_fused_kernel(q) else least
    key_lengths = lengths if key_offsets is None else _lengths("cu_seqlens_k", key_offsets, k)
    batches = []  # Each has a count of segments, and the queries and keys of one.
    for (queries, keys), run in groupby(zip(lengths, key_lengths, strict=True)):
        count, most = len(list(run)), max(_MAX_SCORES // max(q.shape[1] * queries * keys, 1), least, 1)
        batches += [(min(most, count - first), queries, keys) for first in range(0, count, most)]
    batches.append((1, len(q) - sum(lengths), 0))

    def split(x: Tensor, side: int) -> list[Tensor]:
        # One split has one backward pass, where each slice would fill a whole gradient.
        sizes = [batch[0] * batch[side] for batch in batches]
        rest = [len(x) - sum(sizes)] if len(x) > sum(sizes) else []
        pieces = x.split([size for size in sizes if size] + rest) if len(x) and len(x) not in sizes else [x]
        filled = iter(pieces)
        shaped = [(next(filled) if size else x[:0], batch) for size, batch in zip(sizes, batches, strict=True)]
        return [piece.unflatten(0, (batch[0], batch[side])).transpose(1, 2) for piece, batch in shaped]

    options: dict[str, Any] = {"is_causal": causal, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    outputs = [
        SDPA(query, key, value, **options)
        if key.shape[2]
        else query.new_zeros(*query.shape[:3], v.shape[2], dtype=active_dtype(q))
        for query, key, value in zip(split(q, 1), split(k, 2), split(v, 2), strict=True)
        if query.shape[2]
    ]
    return joined(outputs) if outputs else q.new_empty(0, q.shape[1], v.shape[2], dtype=active_dtype(q))


def _lengths(name: str, offsets: Tensor, x: Tensor) -> list[int]:
    return [end - start for start, end in pairwise(offsets_within(name, offsets, len(x)))]
