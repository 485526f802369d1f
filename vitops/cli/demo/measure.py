"""Run each way of calling a tower over the demo's photos."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vitops._internals.torch import dynamo_counters
from vitops.cli.demo.subject import Patches
from vitops.cli.errors import UsageError, first_line

_TIMED_ROUNDS = 2


@dataclass
class Run:
    outputs: list[Tensor] = field(default_factory=list)  # one for each photo
    seconds: list[float] = field(default_factory=list)
    compile_seconds: float = 0.0  # how much longer the first calls took
    graphs: int = 0
    graph_breaks: int = 0


def start_compiler(device: torch.device) -> None:
    """The first compile of a process also probes the toolchain. Neither side should be charged for that."""
    try:
        torch.compile(lambda x: x.sin())(torch.ones(64, device=device))
    except RuntimeError as error:
        cause = first_line(getattr(error, "inner_exception", error))
        raise UsageError(f"torch.compile does not work on {device} here: {cause}") from error


def measure(
    ways: dict[str, Callable[..., Any]], photos: list[Patches], on_step: Callable[[str], None]
) -> dict[str, Run]:
    """The ways take turns on each photo, so that a machine's changing load falls on all alike."""
    counters = dynamo_counters.get()

    def counts() -> tuple[int, int]:
        return counters["stats"]["unique_graphs"], counters["graph_break"].total()

    runs = {way: Run() for way in ways}
    for photo in photos:
        first = {}
        for way, run in runs.items():
            on_step(f"{way}: {photo.photo.name}")
            graphs, breaks = counts()
            output, first[way] = _timed(ways[way], photo)
            run.outputs.append(output)
            run.graphs += counts()[0] - graphs
            run.graph_breaks += counts()[1] - breaks
        rounds = [{way: _timed(tower, photo)[1] for way, tower in ways.items()} for _ in range(_TIMED_ROUNDS)]
        for way, run in runs.items():
            run.seconds.append(min(each[way] for each in rounds))
            run.compile_seconds += max(first[way] - run.seconds[-1], 0)
    return runs


def _timed(tower: Callable[..., Any], photo: Patches) -> tuple[Tensor, float]:
    start = time.perf_counter()
    with torch.no_grad():
        outputs = tower(photo.pixels, **photo.keywords)
    features = outputs.get("pooler_output", outputs.last_hidden_state).cpu()  # waits for the device
    return features, time.perf_counter() - start


def largest_error(run: Run, stock: Run) -> float:
    """The worst photo's largest difference from stock, over its largest value."""
    pairs = zip(run.outputs, stock.outputs, strict=True)
    return torch.stack([(a.double() - b.double()).abs().max() / b.abs().max() for a, b in pairs]).max().item()
