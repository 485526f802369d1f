"""Run one way of calling a tower over the demo's photos."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitops.cli.demo.inputs import Patches


@dataclass(frozen=True)
class Run:
    outputs: list[Tensor]  # one for each photo
    seconds: list[float]  # of each photo's second call
    compile_seconds: float  # how much longer the first calls took
    graphs: int
    graph_breaks: int


def start_compiler(device: torch.device) -> None:
    """The first compile of a process also probes the toolchain. Neither side should be charged for that."""
    torch.compile(lambda x: x.sin())(torch.ones(64, device=device))


def measure(tower: Callable[..., Any], photos: list[Patches], on_photo: Callable[[Patches], None]) -> Run:
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    outputs, seconds, compile_seconds = [], [], 0.0
    for photo in photos:
        on_photo(photo)
        output, first = _timed(tower, photo)
        outputs.append(output)
        seconds.append(_timed(tower, photo)[1])
        compile_seconds += max(first - seconds[-1], 0)
    return Run(outputs, seconds, compile_seconds, counters["stats"]["unique_graphs"], counters["graph_break"].total())


def _timed(tower: Callable[..., Any], photo: Patches) -> tuple[Tensor, float]:
    start = time.perf_counter()
    with torch.no_grad():
        outputs = tower(photo.pixels, grid_thw=photo.grid_thw)
    features = outputs.get("pooler_output", outputs.last_hidden_state).cpu()  # waits for the device
    return features, time.perf_counter() - start


def relative_error(run: Run, stock: Run) -> float:
    """The worst photo's largest difference from stock, over its largest value."""
    pairs = zip(run.outputs, stock.outputs, strict=True)
    return torch.stack([(a.double() - b.double()).abs().max() / b.abs().max() for a, b in pairs]).max().item()
