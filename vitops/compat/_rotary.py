"""flash-attn 2's rotary functions."""

import torch
from torch import Tensor

from vitops.compat._in_place import overwritten
from vitops.meta.attention import assert_offsets


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`x` is `[B, T, H, D]`, or `[T, H, D]` with `cu_seqlens`. The tables are `[positions, R/2]`.

    Each sequence starts at the row of the tables that `seqlen_offsets` gives: one number, or one for each sequence.
    """
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x must be [B, T, H, D], or [T, H, D] with cu_seqlens, got shape {list(x.shape)}")
    if cu_seqlens is None and not isinstance(seqlen_offsets, Tensor):
        end = seqlen_offsets + x.shape[1]
        if seqlen_offsets < 0 or end > cos.shape[0]:
            raise ValueError(f"positions {seqlen_offsets} to {end - 1} are not within the {cos.shape[0]} rows of cos")
        cos, sin = cos[seqlen_offsets:end], sin[seqlen_offsets:end]
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)
        cos, sin = (torch.nn.functional.embedding(positions, table) for table in (cos, sin))

    def rotate(source: Tensor) -> Tensor:
        """The raw op, since flash-attn takes tables that repeat themselves as they are."""
        return torch.ops.vitops.rotary.default(source, cos, sin, bool(interleaved))  # type: ignore[no-any-return]

    return overwritten(x, rotate) if inplace else rotate(x)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` as model code calls it from autograd functions of its own. `conjugate` rotates backwards."""
    sin = -sin if conjugate else sin
    return apply_rotary_emb(x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens, max_seqlen)


def _positions(x: Tensor, first: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    count = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if isinstance(first, Tensor) and first.shape != (count,):
        raise ValueError(f"seqlen_offsets must hold one number for each of {count} sequences, got {list(first.shape)}")
    tokens = torch.arange(x.shape[-3], device=x.device)
    firsts = tokens.new_zeros(count) + (first.to(x.device) if isinstance(first, Tensor) else first)
    if cu_seqlens is None:
        return firsts[:, None] + tokens
    assert_offsets("cu_seqlens", cu_seqlens, x.shape[0])
    offsets = cu_seqlens.to(x.device, torch.int64)
    segment = torch.searchsorted(offsets, tokens, right=True).clamp(max=count) - 1
    # Rows past the last offset belong to no sequence, and may lie beyond the tables.
    return torch.where(tokens < offsets[-1], tokens - offsets[segment] + firsts[segment], 0)
