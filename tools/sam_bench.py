"""Time SAM-base's encoder beside stock and OpenVINO, and measure its peak memory, in inference and in training.

It has random weights, and runs on one thread. The contenders are timed in turns, after their outputs have been checked
against stock's. Each peak is that of a fresh process, beyond its weights; a training step's includes the gradients.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import torch
import transformers
from rich.table import Table

import vitops
from vitops.cli.bench import meters
from vitops.cli.bench.peers import openvino
from vitops.cli.bench.race import Race, relative_error
from vitops.cli.options import DTYPES
from vitops.cli.output import plain_console

CPU = torch.device("cpu")
STOCK, EAGER, PATCH, COMPILE, OPENVINO = "stock", "stock, eager", "vitops.patch", "vitops.compile", "OpenVINO"
CHANGES = {PATCH: vitops.patch, COMPILE: partial(vitops.compile, fullgraph=True)}
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1, "float16": 0.02}


class Encoder(torch.nn.Module):
    """Every instance has the same weights. It returns a plain tuple, which OpenVINO can trace."""

    def __init__(self, options, way):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.SamVisionConfig(
            image_size=options.size,
            num_hidden_layers=options.depth,
            global_attn_indexes=list(range(2, options.depth, 3)),
            attn_implementation="eager" if way == EAGER else "sdpa",
        )
        self.tower = transformers.SamVisionModel(config).vision_encoder.eval()
        # Stock starts the position tables as zeros, and its other weights very near.
        for name, weight in self.named_parameters():
            if weight.dim() > 1:
                torch.nn.init.normal_(weight, std=0.1 if "rel_pos" in name else 0.02)

    def forward(self, pixels):
        return (self.tower(pixels).last_hidden_state,)


def build(options, way):
    """A function from pixels to outputs, and its input."""
    dtype, encoder = DTYPES[options.dtype], Encoder(options, way)
    pixels = torch.randn(1, 3, options.size, options.size)
    if way == OPENVINO:
        return openvino.PEER.whole_model(encoder, pixels, dtype), pixels
    return CHANGES.get(way, lambda model: model)(encoder.to(dtype)), pixels.to(dtype)


@torch.no_grad()
def race(options, ways):
    first = []

    def error_of(outputs):
        """Stock runs first, and is what the others are compared with."""
        first.extend(() if first else outputs)
        return relative_error(outputs[0], first[0])

    contenders = {way: {"": lambda way=way: partial(*build(options, way))} for way in ways}
    entries = Race(CPU, error_of, TOLERANCES[options.dtype], options.runs, seconds_each=120).run(contenders)
    if not entries[0].seconds:
        raise SystemExit(f"stock did not run: {entries[0].note}")
    return entries


def peak_memory(options, way, is_training):
    torch.set_num_threads(1)
    with torch.set_grad_enabled(is_training):
        run, pixels = build(options, way)

        def step():
            (out,) = run(pixels)
            if is_training:
                out.square().mean().backward()

        # The compiler's own memory is not the step's. One block of each kind has every graph compiled.
        if way == COMPILE:
            layers = run.tower.layers
            run.tower.layers = torch.nn.ModuleList({each.window_size: each for each in layers}.values())
            step()
            run.tower.layers = layers
            run.zero_grad()
        with meters.memory_growth(CPU) as growth:
            step()
            return growth()


def peaks(options, ways):
    """Another process changes no peak, so two run at a time."""
    jobs = [(way, True) for way in ways if way in (STOCK, PATCH, COMPILE)] + [(way, False) for way in ways]

    def in_a_fresh_process(job):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(peak_memory, options, *job).result()

    with ThreadPoolExecutor(options.processes) as threads:
        return dict(zip(jobs, threads.map(in_a_fresh_process, jobs), strict=True))


def show_times(options, entries):
    title = f"{options.depth} blocks, {options.size:,} px, {options.dtype}"
    table = Table("SAM-base, one thread", "seconds", "over stock", "error", title=title, box=None)
    for each in entries:
        if each.seconds:
            ratio = entries[0].seconds / each.seconds
            table.add_row(each.name, f"{each.seconds:.2f}", f"{ratio:.2f}", f"{each.error:.1e}")
        else:
            table.add_row(each.name, each.note)
    plain_console().print(table)


def show_peaks(ways, memory):
    def peak(way, is_training):
        ours, stock = memory.get((way, is_training)), memory[STOCK, is_training]
        return f"{ours / 1e6:,.0f} ({ours / stock:.2f})" if ours and stock else ""

    table = Table("peak MB (over stock)", "inference", "training", box=None)
    for way in ways:
        table.add_row(way, peak(way, False), peak(way, True))
    plain_console().print(table)


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.sam_bench", description=__doc__)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    parser.add_argument("--depth", type=int, default=12, help="blocks, of which every third is global")
    parser.add_argument("--size", type=int, default=1024, help="the image's side, in pixels")
    parser.add_argument("--runs", type=int, default=2, help="timed calls of each contender, after two that are not")
    parser.add_argument("--eager", action="store_true", help="add stock with eager attention")
    parser.add_argument("--no-memory", action="store_true", help="measure only the time")
    parser.add_argument("--processes", type=int, default=2, help="that measure memory at once; stock trains in 9 GB")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ways = [STOCK, *[EAGER] * options.eager, PATCH, COMPILE, *[OPENVINO] * bool(find_spec("openvino"))]
    entries = race(options, ways)
    show_times(options, entries)
    if not options.no_memory:
        timed = [each.name for each in entries if each.seconds]
        show_peaks(timed, peaks(options, timed))


if __name__ == "__main__":
    main()
