"""Offsets on a device whose values the host already has.

A tower works its offsets out on the host and never writes to them. What it knows rides on the tensor object, which
reaches the op as it is, through a compiled graph and into the backward pass. So it is in no schema and no guard.
A copy knows nothing, and takes the slower, careful paths.
"""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_ATTRIBUTE = "_vitops_known"


class Known:
    """Offsets that start at 0 and never fall."""

    def __init__(self, values: list[int]) -> None:
        self.values = values
        self.lengths = [end - start for start, end in pairwise(values)]
        self.shortest, self.longest = min(self.lengths, default=0), max(self.lengths, default=0)
        self.choices: dict[Hashable, Any] = {}  # the registry's, which so end with the pass


def known_offsets(values: list[int], device: torch.device) -> Tensor:
    """For a caller that lets no other code write to the result."""
    offsets = torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
    setattr(offsets, _ATTRIBUTE, Known(values))
    return offsets


def known(offsets: Tensor) -> Known | None:
    return getattr(offsets, _ATTRIBUTE, None)


def known_or_on_host(offsets: Tensor, device: torch.device) -> Known | None:
    """For a kernel on `device`. The op has checked offsets that are on the host."""
    return known(offsets) or (Known(offsets.tolist()) if is_on_host(offsets, device) else None)


def is_on_host(offsets: Tensor, device: torch.device) -> bool:
    return offsets.device != device
