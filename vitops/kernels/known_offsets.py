"""Offsets on a device whose values, or bounds on whose lengths, the host already has.

A tower works its offsets out on the host, and no other code writes to them. What it knows rides on the tensor object,
which reaches the op as it is, through a compiled graph and into the backward pass. So it is in no schema and no guard.
A copy knows nothing, and takes the slower, careful paths.
"""

from collections.abc import Hashable
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from vitops.kernels import devices

_ATTRIBUTE, _IS_VALID = "_vitops_known", "_vitops_is_valid"


class Bounds:
    """What holds of a CUDA graph's offsets in every replay. They start at 0, never fall, and stay within the tokens."""

    def __init__(self, end: int | None, shortest: int, longest: int) -> None:
        """`end` is the last offset, if that is always the same."""
        self.end, self.shortest, self.longest = end, shortest, longest
        self.choices: dict[Hashable, Any] = {}  # These are the registry's, which so end with the pass.

    def signature(self) -> Hashable:
        """All that a kernel may take from this."""
        return self.end, self.shortest, self.longest


class Known(Bounds):
    """The very values."""

    def __init__(self, values: list[int]) -> None:
        self.values = values
        self.lengths = [end - start for start, end in pairwise(values)]
        super().__init__(values[-1], min(self.lengths, default=0), max(self.lengths, default=0))

    def signature(self) -> Hashable:
        return (tuple(self.values),)

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The count and length of each run of equal segments, less the empty ones."""
        return [(len(list(run)), length) for length, run in groupby(filter(None, self.lengths))]


def known_offsets(values: list[int], device: torch.device) -> Tensor:
    """For a caller that lets no other code write to the result."""
    return noted(devices.send(torch.tensor(values, dtype=torch.int32, device="cpu"), device), Known(values))


def home_of_offsets(device: torch.device) -> torch.device:
    """Where to keep known offsets. Only the kernels of a recent GPU read them on the device.

    Off CUDA a copy would also wait, and other vendors' kernels want them on the host.
    """
    return torch.device("cpu") if devices.why_not_a_recent_gpu(device) else device


def noted(offsets: Tensor, found: Bounds | None) -> Tensor:
    """`offsets` itself, which now carries what is known of it."""
    if found is not None:
        setattr(offsets, _ATTRIBUTE, found)
    return offsets


def made_by_us(offsets: Tensor) -> Tensor:
    """`offsets` itself, which are valid, though the host has not seen them.

    Not for an op's output: its caller may write to that, and Inductor reuses the very tensor for other values.
    """
    setattr(offsets, _IS_VALID, True)
    return offsets


def needs_a_check(offsets: Tensor) -> bool:
    """The op has checked those that are on the host, or whose values it knows."""
    return not offsets.is_cpu and bounds(offsets) is None and not hasattr(offsets, _IS_VALID)


def bounds(offsets: Tensor) -> Bounds | None:
    return getattr(offsets, _ATTRIBUTE, None)


def known(offsets: Tensor) -> Known | None:
    found = getattr(offsets, _ATTRIBUTE, None)
    return found if isinstance(found, Known) else None


def bounds_or_on_host(offsets: Tensor, device: torch.device) -> Bounds | None:
    """For a kernel on `device`. The op has checked offsets that are on the host."""
    return bounds(offsets) or (Known(offsets.tolist()) if is_on_host(offsets, device) else None)


def is_on_host(offsets: Tensor, device: torch.device) -> bool:
    return offsets.device != device
