"""What a tower passes as `max_seqlen`, which reaches its attention unread, where only library code can see it."""

from typing import NamedTuple

from torch import Tensor

from vitops.kernels.known_offsets import known_offsets

UNCOVERED = "cu_seqlens does not run from 0 to the count of tokens"


class Vouched(NamedTuple):
    """The offsets cover every token, and each table is one half, repeated.

    To check that would take a read of the values, which a tracer cannot make and a GPU must wait for.
    """

    is_expressible: bool = False  # a compiled block has found that out, so its graph needs no guards on it


class Unchecked:
    """The same of the tables. The offsets are the tower's own work, and are read once in this pass."""

    def __init__(self) -> None:
        self._read: dict[tuple[int, int], tuple[Tensor, Tensor | None]] = {}

    def checked(self, offsets: Tensor, tokens: int) -> Tensor | None:
        key = id(offsets), tokens
        if key not in self._read:
            self._read[key] = offsets, checked(offsets, tokens)  # kept, so that no other tensor gets its id
        return self._read[key][1]

    # Towers add to the longest length for a class token, and divide it after a merger.
    def __add__(self, other: int) -> "Unchecked":
        return self

    def __floordiv__(self, other: int) -> "Unchecked":
        return self


def checked(offsets: Tensor, tokens: int, mark: object = None) -> Tensor | None:
    """A copy for kernels to trust, if they cover the tokens. A user's code may still write to the original."""
    if isinstance(mark, Unchecked):
        return mark.checked(offsets, tokens)
    values = offsets.tolist()
    covers = len(values) > 1 and values[0] == 0 and values[-1] == tokens and values == sorted(values)
    return known_offsets(values, offsets.device) if covers else None
