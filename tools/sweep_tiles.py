"""Tune one row of the Triton tile table on this GPU, and print it ready to paste.

From the row's present tiles it tries each neighbour, moves to the fastest and repeats. A tile is timed
only after its results have passed against float64.
"""

import argparse
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, cycle
from statistics import geometric_mean
from unittest.mock import patch

import torch
import triton.testing
from rich.console import Console
from rich.table import Table
from triton.errors import TritonError

from tools.triton_compile import SHARED_MEMORY, compile_all
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall
from vitops.kernels.triton import MAX_HEAD_SIZE, attention, attention_backward, launch, tiles
from vitops.kernels.triton.interpreter import is_interpreted
from vitops.kernels.triton.tiles import Key, Tile, Tiles
from vitops.testing._attention_case import AttentionCase
from vitops.testing._triton_interpreter import repaired

_WORTH_A_MOVE = 0.98  # a smaller gain is within the noise of a timing
_ROW_OF_WINDOWS = (64, 64, 64, 64, 64, 32)  # of an image whose width is not a whole number of them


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


def workloads(kernel: str, options: argparse.Namespace, device: torch.device) -> list[Callable[[], object]]:
    """What the kernel is there for: windows, four pages, or for the backward both."""
    tokens, size, dtype = options.tokens, options.head_size, options.dtype
    q, k, v = torch.randn(tokens, 3, options.heads, size, device=device, dtype=dtype).unbind(1)
    angles = torch.randn(tokens, size // 2, device=device)

    def fields(lengths: Sequence[int]) -> tuple:
        # Padded with empty segments, as a patched tower's are.
        ends = (min(end, tokens) for end in accumulate(cycle(lengths), initial=0))
        offsets = torch.tensor([next(ends) for _ in range(tokens // 4 + 1)], dtype=torch.int32, device=device)
        return q, k, v, offsets, offsets, None, size**-0.5, (-1, -1)

    windows, pages = fields(_ROW_OF_WINDOWS), fields([tokens // 4])
    if kernel == "short":
        return [partial(attention.run, RotaryAttentionCall(*windows, angles.cos(), angles.sin(), False))]
    if kernel == "long":
        return [partial(attention.run, AttentionCall(*pages))]
    calls = [
        AttentionBackwardCall(*each, *attention.run(AttentionCall(*each)), torch.randn_like(q), None)
        for each in (windows, pages)
    ]
    return [partial(attention_backward.run, call) for call in calls]


def check(kernel: str, options: argparse.Namespace, device: torch.device) -> None:
    """In the layout of the workloads, so that the compiled kernel that passes is the one that is timed."""
    pairs = options.head_size // 2 if kernel == "short" else None
    longest = min(600, options.tokens)
    case = AttentionCase(
        "sweep", (24, 64, 0, longest, 7), heads=min(options.heads, 2), head_size=options.head_size, pairs=pairs,
        layout="packed", tail=5,
    )  # fmt: skip
    case.check("triton", options.dtype, device, backward=kernel.startswith("grad"))


def milliseconds(run: Callable[[], object]) -> float:
    if is_interpreted():
        return 1e3 * timeit.timeit(run, number=1)
    return triton.testing.do_bench_cudagraph(run, return_mode="median")  # no launch cost of Python's


def with_tile(row: Key, kernel: str, tile: Tile):
    return patch.dict(tiles.TABLE, {row: tiles.TABLE[row]._replace(**{kernel: tile})})


def climb(kernel: str, row: Key, options: argparse.Namespace, device: torch.device, console: Console) -> Tile | None:
    """The fastest tile found, or None if none was right."""
    runs = workloads(kernel, options, device)
    best, best_time = None, float("inf")
    tried: set[Tile] = set()
    present = getattr(tiles.TABLE[row], kernel)
    queue = [present, *neighbours(kernel, present, row[0])]
    while queue and len(tried) < options.tries:
        tile = queue.pop(0)
        tried.add(tile)
        try:
            with with_tile(row, kernel, tile):
                check(kernel, options, device)
                time = geometric_mean(map(milliseconds, runs))
        except (AssertionError, TritonError) as error:
            verdict = "WRONG" if isinstance(error, AssertionError) else "refused"
            console.print(f"{kernel:8}{spelled(tile):24}{verdict}: {str(error).splitlines()[0]}")
        else:
            console.print(f"{kernel:8}{spelled(tile):24}{time:.4f} ms")
            if time < best_time * _WORTH_A_MOVE:
                best, best_time = tile, time
        if not queue and best:
            queue = [each for each in neighbours(kernel, best, row[0]) if each not in tried]
    return best


def survey(kernel: str, row: Key, options: argparse.Namespace) -> Table:
    """What the compiler makes of the present tile and its neighbours."""
    table = Table(kernel, "registers", "spilled bytes", "shared KB", "fits")
    present = getattr(tiles.TABLE[row], kernel)
    for tile in [present, *neighbours(kernel, present, row[0])][: options.tries]:
        try:
            with with_tile(row, kernel, tile):
                # Of the two short kernels, the last is the fused one.
                used = compile_all(options.target, options.dtype, options.head_size, only=f"{kernel}_kernel")[-1]
        except TritonError:
            table.add_row(spelled(tile), "does not compile")
        else:
            figures = used.registers, used.spilled, used.shared_memory // 1024, used.fits(options.target)
            table.add_row(spelled(tile), *map(str, figures))
    return table


def spelled(tile: Tile) -> str:
    return str(tuple(value for value in tile if value is not None))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep_tiles", description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--head-size", type=int, default=80)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=4 * 2304)
    parser.add_argument("--kernels", nargs="+", choices=Tiles._fields, default=Tiles._fields)
    parser.add_argument("--tries", type=int, default=25, help="the most tiles to try for each kernel")
    parser.add_argument("--target", choices=SHARED_MEMORY, help="with no GPU: compile for this one, and time nothing")
    options = parser.parse_args(arguments)
    options.dtype = getattr(torch, options.dtype)
    if not 2 <= options.head_size <= MAX_HEAD_SIZE or options.tokens < 4 or min(options.heads, options.tries) < 1:
        parser.error(f"needs a head size from 2 to {MAX_HEAD_SIZE}, 4 tokens, one head and one try at least")
    if options.target and is_interpreted():
        parser.error("--target compiles, so TRITON_INTERPRET must not be set")
    if not (options.target or is_interpreted() or torch.cuda.is_available()):
        parser.error("found no GPU: pass --target to see what the compiler makes of each tile")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    console = Console(markup=False, highlight=False, soft_wrap=True)
    device = torch.device("cpu" if is_interpreted() or options.target else "cuda")
    architecture = options.target or launch.tile_architecture(device)
    row = tiles.key(architecture, options.dtype, options.head_size)
    if options.target:
        for kernel in options.kernels:
            console.print(survey(kernel, row, options))
        return
    with repaired(), patch.dict(tiles.TABLE):
        for kernel in options.kernels:
            if (best := climb(kernel, row, options, device, console)) is None:
                raise SystemExit(f"no tile of the {kernel} kernel passed")
            tiles.TABLE[row] = tiles.TABLE[row]._replace(**{kernel: best})
        machine = "the interpreter, whose times mean nothing" if is_interpreted() else torch.cuda.get_device_name()
        console.print(f"\n    # Swept on {machine}, triton {triton.__version__}, head size {options.head_size}.")
        console.print(f'    ("{architecture}", {row[1]}, {row[2]}): ({", ".join(map(spelled, tiles.TABLE[row]))}),')


if __name__ == "__main__":
    main()
