"""Find Triton's fastest tiles: try each neighbour of the present one, move to the fastest, and repeat.

A tile is timed only after its results have passed against float64.
"""

import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from statistics import geometric_mean
from typing import Any

import torch
import triton.testing
from rich.console import Console
from triton.errors import TritonError

from vitops.cli.errors import first_line
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall
from vitops.kernels.choice import registry, tuning
from vitops.kernels.choice.tiles import Tile, Tiles
from vitops.kernels.known_offsets import known_offsets
from vitops.kernels.triton import attention, attention_backward, launch
from vitops.kernels.triton.interpreter import is_interpreted
from vitops.testing._attention_case import AttentionCase

_WORTH_A_MOVE = 0.98  # a smaller gain is within the noise of a timing
_ROW_OF_WINDOWS = (64, 64, 64, 64, 64, 32)  # of an image whose width is not a whole number of them


@dataclass(frozen=True)
class Trial:
    device: torch.device
    dtype: torch.dtype
    head_size: int
    heads: int = 16
    tokens: int = 4 * 2304

    def using(self, row: Tiles) -> AbstractContextManager[None]:
        key = str(self.dtype).removeprefix("torch."), self.head_size
        return tuning.trying(self.device, tuning.Tuning(tiles={key: row}))

    def check(self, kernel: str) -> None:
        """In the layout of the workloads, so that the compiled kernel that passes is the one that is timed."""
        case = AttentionCase(
            "tune", (24, 64, 0, min(600, self.tokens), 7), heads=min(self.heads, 2), head_size=self.head_size,
            pairs=self.head_size // 2 if kernel == "short" else None, layout="packed", tail=5,
        )  # fmt: skip
        case.check("triton", self.dtype, self.device, backward=kernel.startswith("grad"))

    def workloads(self, kernel: str) -> list[Callable[[], object]]:
        """What the kernel is there for: windows, four pages, or for the backward both."""
        shape = self.tokens, 3, self.heads, self.head_size
        q, k, v = torch.randn(shape, device=self.device, dtype=self.dtype).unbind(1)
        angles = torch.randn(self.tokens, self.head_size // 2, device=self.device)

        def fields(lengths: Sequence[int]) -> tuple[Any, ...]:
            ends, each = [0], cycle(lengths)
            while ends[-1] < self.tokens:
                ends.append(min(ends[-1] + next(each), self.tokens))
            offsets = known_offsets(ends, self.device)
            return q, k, v, offsets, offsets, None, self.head_size**-0.5, (-1, -1)

        windows, pages = fields(_ROW_OF_WINDOWS), fields([self.tokens // 4])
        if kernel == "short":
            tables: tuple[Any, ...] = angles.cos(), angles.sin(), False
            return [partial(attention.run, RotaryAttentionCall(*windows, *tables))]
        if kernel == "long":
            return [partial(attention.run, AttentionCall(*pages))]
        calls: list[Any] = [
            (*each, *attention.run(AttentionCall(*each)), torch.randn_like(q), None) for each in (windows, pages)
        ]
        return [partial(attention_backward.run, AttentionBackwardCall(*call)) for call in calls]


def best_row(trial: Trial, tries: int, console: Console, kernels: Sequence[str] = Tiles._fields) -> Tiles:
    """A kernel none of whose tiles is right keeps the one that it has."""
    row = launch.tiles_at(trial.device, trial.dtype, trial.head_size)
    console.print(f"Tiles for {trial.dtype}, head size {trial.head_size}")
    for kernel in kernels:
        row = _climb(trial, row, kernel, tries, console)
    return row


def _climb(trial: Trial, row: Tiles, kernel: str, tries: int, console: Console) -> Tiles:
    architecture, best_time = launch.tile_architecture(trial.device), float("inf")
    tried: set[Tile] = set()
    queue = [getattr(row, kernel)]
    while queue and len(tried) < tries:
        tile = queue.pop(0)
        tried.add(tile)
        candidate = row._replace(**{kernel: tile})
        try:
            with trial.using(candidate):
                trial.check(kernel)
                time = geometric_mean(map(_milliseconds, trial.workloads(kernel)))
        except (AssertionError, TritonError, registry.BackendDeclinedError) as error:
            verdict = f"{'WRONG' if isinstance(error, AssertionError) else 'refused'}: {first_line(error)}"
        else:
            verdict = f"{time:.4f} ms"
            if time < best_time * _WORTH_A_MOVE:
                row, best_time = candidate, time
        console.print(f"  {kernel:8}{spelled(tile):24}{verdict}", soft_wrap=True)
        queue = queue or [each for each in neighbours(kernel, getattr(row, kernel), architecture) if each not in tried]
    return row


def neighbours(kernel: str, tile: Tile, architecture: str) -> Iterator[Tile]:
    reshaped = tile._replace(registers=None)  # a cap suits one shape
    found = [reshaped._replace(warps=warps) for warps in (tile.warps // 2, tile.warps * 2)]
    if kernel != "short":  # its size is the longest segment that it takes, and it has no loop to pipeline
        for factor in (0.5, 2):
            rows, visited, warps = (int(value * factor) for value in (tile.rows, tile.visited, tile.warps))
            found += [reshaped._replace(rows=rows), reshaped._replace(rows=rows, warps=warps)]
            found += [reshaped._replace(visited=visited)]
        found += [tile._replace(stages=stages) for stages in (tile.stages - 1, tile.stages + 1)]
    if architecture.startswith("sm_"):
        found += [tile._replace(registers=cap) for cap in (None, 96, 128, 168)]
    for each in dict.fromkeys(found):
        sizes_fit = 16 <= each.rows <= 256 and 16 <= each.visited <= 256
        if each != tile and sizes_fit and 2 <= each.warps <= 8 and 1 <= each.stages <= 5:
            yield each


def spelled(tile: Tile) -> str:
    return str(tuple(value for value in tile if value is not None))


def _milliseconds(run: Callable[[], object]) -> float:
    if is_interpreted():
        return 1e3 * timeit.timeit(run, number=1)
    return float(triton.testing.do_bench_cudagraph(run, return_mode="median"))  # no launch cost of Python's
