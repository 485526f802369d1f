"""What a tower tells its attention. It passes a mark as `max_seqlen` or as the mask, if only library code can see it.

To find the same out from the tensors takes a read of their values, which a tracer cannot make and a GPU must wait for.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.integrations.attention.masks import real_keys
from vitops.integrations.transformers.implementations import is_flash
from vitops.integrations.watching import is_readable
from vitops.kernels.known_offsets import Known, home_of_offsets, known, known_offsets, noted

UNCOVERED = "cu_seqlens does not run from 0 to the count of tokens"


class Trusted(NamedTuple):
    """The offsets run from 0 to the count of tokens, and each rotary table is one half, repeated."""

    is_plain: bool = False  # A compiled block has checked the rest of the call too, so its graph needs no guards on it.
    known: Known | None = None  # A device hook may copy the offsets to another GPU, and a copy knows nothing.


class Unchecked:
    """The tables are as `Trusted` says. The offsets are the tower's own work, and are read once in this pass."""

    def __init__(self) -> None:
        # Each entry keeps the tensor that was read, so that no other gets its id.
        self.read: dict[tuple[int, int], tuple[Tensor, Tensor | None]] = {}

    # Towers add to the longest length for a class token, and divide it after a merger.
    def __add__(self, other: int) -> "Unchecked":
        return self

    def __floordiv__(self, other: int) -> "Unchecked":
        return self


class Segments(NamedTuple):
    """The rows of a batch. A padded token is no key, but it is still a query, since later layers read its output."""

    offsets: Tensor
    key_order: Tensor | None = None  # the real tokens and then the padding, if there is any
    key_offsets: Tensor | None = None
    kept: Tensor | None = None  # This is `[T, 1, 1]`. Flash kernels give zeros for the other queries.
    mask: Tensor | None = None  # This is what the tower would have passed.
    known: tuple[Known | None, Known | None] | None = None  # for both offsets, as in `Trusted`

    def before_a_move(self) -> "Segments":
        return self._replace(known=(known(self.offsets), None if self.key_offsets is None else known(self.key_offsets)))

    def after_a_move(self) -> "Segments":
        if torch.compiler.is_dynamo_compiling() or self.known is None:
            return self
        for offsets, found in zip((self.offsets, self.key_offsets), self.known, strict=True):
            _restore(offsets, found)
        return self._replace(known=None)


def _restore(offsets: Tensor | None, found: Known | None) -> None:
    if torch.compiler.is_dynamo_compiling():  # To look would tie the graph to one count of segments.
        return
    # A tower may pass its frames' mark with its windows' offsets. Those are the same offsets if they are as many.
    if found is not None and offsets is not None and len(offsets) == len(found.values):
        noted(offsets, found)


def mark_among(*values: Any) -> Any:
    for each in values:
        if isinstance(each, (Trusted, Unchecked, Segments)):  # Dynamo in torch 2.9 cannot trace a union of types.
            return each
    return None


def checked(offsets: Tensor, tokens: int, mark: object = None) -> Tensor | None:
    """Offsets for kernels to trust, or None if they do not cover the tokens. In a trace, that fails at run time."""
    if isinstance(mark, Trusted):
        _restore(offsets, mark.known)
        return offsets
    if not is_readable(offsets):
        assert_on_device(offsets[-1] == tokens, UNCOVERED)
        return offsets
    if isinstance(mark, Unchecked):
        if (key := (id(offsets), tokens)) not in mark.read:
            mark.read[key] = offsets, checked(offsets, tokens)
        return mark.read[key][1]
    values = offsets.tolist()
    covers = len(values) > 1 and values[0] == 0 and values[-1] == tokens and values == sorted(values)
    # It makes a copy, since a hook may write to them.
    return known_offsets(values, home_of_offsets(offsets.device)) if covers else None


def real_tokens(mask: Any, states: Tensor, implementation: str) -> Tensor | None:
    """`[B, N]`, if `mask` can be read, and does no more than hide the padding of `states`."""
    tiles, tokens, _ = states.shape
    if not isinstance(mask, Tensor) or not is_readable(mask) or mask.requires_grad:
        return None
    if is_flash(implementation):
        return mask.bool() if mask.shape == (tiles, tokens) and not mask.is_floating_point() else None
    # Eager attention would add even a mask of bools to the scores.
    hides = mask.is_floating_point() or (mask.dtype == torch.bool and implementation != "eager")
    real = real_keys(mask) if hides and mask.shape in ((tiles, 1, tokens, tokens), (tiles, 1, 1, tokens)) else None
    # Floats that hide every key leave a tile's weights equal, where we would give zeros.
    return None if real is None or (mask.is_floating_point() and not real.any(1).all()) else real


def segments_of(real: Tensor | None, states: Tensor, implementation: str, *, may_read: bool) -> Segments:
    """The segments of the batch `states`, in which `real` is false for padding."""
    tiles, tokens, _ = states.shape
    if may_read:
        offsets = known_offsets([tile * tokens for tile in range(tiles + 1)], states.device)
    else:
        offsets = torch.arange(tiles + 1, dtype=torch.int32, device=states.device) * tokens
    if real is None:
        return Segments(offsets)
    # To flatten a slice of the mask would have a trace assume more than one tile, so it is copied first.
    real = real.new_empty((tiles, tokens)).copy_(real)
    index, earlier = torch.arange(tiles * tokens, device=real.device), real.flatten().long().cumsum(0)
    places = torch.where(real.flatten(), earlier - 1, index - earlier + real.sum())
    key_order = torch.zeros_like(index).scatter(0, places, index)
    key_offsets = F.pad(real.long().sum(1).cumsum(0), (1, 0)).int()
    if may_read:
        key_offsets = known_offsets(key_offsets.tolist(), states.device)
    return Segments(offsets, key_order, key_offsets, real.view(-1, 1, 1) if is_flash(implementation) else None)


def as_if_padded(segments: Segments, states: Tensor, implementation: str) -> Segments:
    """Give tiles with no padding the same form as the others, so that one graph serves both."""
    if segments.key_order is not None:
        return segments
    count, found = states.shape[0] * states.shape[1], known(segments.offsets)
    kept = states.new_ones((count, 1, 1), dtype=torch.bool) if is_flash(implementation) else None
    # With the same tensor twice, Dynamo would guard on that. The op still sees that their values are equal.
    key_offsets = known_offsets(found.values, states.device) if found else segments.offsets.clone()
    return Segments(segments.offsets, torch.arange(count, device=states.device), key_offsets, kept, segments.mask)
