"""cos and sin tables for the rotary ops: plain PyTorch, float32, no buffers.

The frequencies are worked out on each call, so casting a model or building it on the meta device cannot
round or lose them. There is no matrix product here for autocast to narrow.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def axial_tables(positions: Tensor, head_size: int, *, theta: float = 10_000.0) -> tuple[Tensor, Tensor]:
    """Tables for vision rotary, in which each axis turns an equal share of the channel pairs.

    Args:
        positions: `[..., T, A]`; for 2-D rotary, each patch's row and column.
        head_size: each axis gets `head_size // (2 * A)` pairs. Channels left over are not rotated.
        theta: the base of the frequencies.

    Returns:
        `(cos, sin)`, each `[..., T, A * pairs]`.
    """
    if positions.dim() < 2 or not 0 < 2 * positions.shape[-1] <= head_size:
        raise ValueError(
            f"positions must be [..., tokens, axes] with 1 to {head_size // 2} axes for a head_size of "
            f"{head_size}, got shape {list(positions.shape)}"
        )
    ladder = frequencies(head_size // (2 * positions.shape[-1]), theta, positions.device)
    angles = (positions.float().unsqueeze(-1) * ladder).flatten(-2)
    return angles.cos(), angles.sin()


def mrope_tables(
    positions: Tensor,
    rotary_size: int,
    sections: Sequence[int],
    *,
    theta: float = 10_000.0,
    interleaved_sections: bool = False,
) -> tuple[Tensor, Tensor]:
    """Tables for M-RoPE, in which the axes share out one ladder of frequencies.

    Args:
        positions: `[A, ..., T]`, as transformers' `position_ids`: time, height and width.
        rotary_size: R, the channels that are rotated.
        sections: the pairs that each axis gets; they sum to R/2.
        theta: the base of the frequencies.
        interleaved_sections: deal the pairs out in turn, as Qwen3-VL does. Later axes get at most every
            A-th pair, and the first gets what is left. Otherwise each axis gets one chunk, as in Qwen2.5-VL.

    Returns:
        `(cos, sin)`, each `[..., T, R/2]`.
    """
    axes, pairs = len(sections), sum(sections)
    if not sections or 2 * pairs != rotary_size or min(sections) < 0:
        raise ValueError(
            f"sections must be counts that sum to half of rotary_size, {rotary_size}, got {list(sections)}"
        )
    if positions.dim() < 2 or positions.shape[0] != axes:
        raise ValueError(f"positions must be [{axes} axes, ..., tokens], got shape {list(positions.shape)}")
    pair = torch.arange(pairs, device=positions.device)
    by_axis = positions.float().unsqueeze(-1)
    position = by_axis[0]
    for axis in range(1, axes):
        if interleaved_sections:
            owned = (pair % axes == axis) & (pair < axes * sections[axis])
        else:
            owned = pair >= sum(sections[:axis])
        position = torch.where(owned, by_axis[axis], position)
    angles = position * frequencies(pairs, theta, positions.device)
    return angles.cos(), angles.sin()


def frequencies(pairs: int, theta: float, device: torch.device) -> Tensor:
    if not theta > 0:
        raise ValueError(f"theta must be positive, got {theta}")
    return 1 / theta ** (torch.arange(pairs, dtype=torch.float32, device=device) / pairs)
