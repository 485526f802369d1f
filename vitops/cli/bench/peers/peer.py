"""What a peer is, and the loop that serves those which take only dense batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor, nn

from vitops.cli.bench.workloads import Pack

# q, k and v, each [T, H, D], to the output.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# A tower's pixels to its outputs.
Runner = Callable[[Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Peer:
    settings: Mapping[str, Callable[[Pack], Attend]]  # the fastest one counts
    default_on: tuple[str, ...]  # device types
    load: Callable[[], object] = lambda: None  # raises if the peer is not there
    has_backward: bool = True
    # From a float32 module, its one input and the dtype to compute in, to what runs it.
    whole_model: Callable[[nn.Module, Tensor, torch.dtype], Runner] | None = None
    # The same in each setting of its own int8.
    int8_models: Mapping[str, Callable[[nn.Module, Tensor, torch.dtype], Runner]] = field(default_factory=dict)


def runs_of(lengths: Sequence[int]) -> list[tuple[int, int]]:
    """`(count, length)` for each run of neighbouring segments of equal length."""
    return [(len(list(run)), length) for length, run in groupby(lengths)]


def batches(runs: Sequence[tuple[int, int]], *tensors: Tensor) -> Iterator[list[Tensor]]:
    """For each run, a view of each of `tensors` as `[count, length, ...]`."""
    sizes = [count * length for count, length in runs]
    for run, parts in zip(runs, zip(*(x.split(sizes) for x in tensors), strict=True), strict=True):
        yield [part.unflatten(0, run) for part in parts]
