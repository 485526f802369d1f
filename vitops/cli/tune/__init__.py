"""Check and time each backend on this machine, and save the winners for the default choice to follow."""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from math import inf

import torch
from rich.console import Console
from rich.table import Column, Table

from vitops.cli.bench import attention, rankings
from vitops.cli.bench.jobs import Job
from vitops.cli.bench.report import milliseconds_of
from vitops.cli.bench.results import Result
from vitops.cli.errors import UsageError
from vitops.cli.options import DTYPES, count_up_to, ready_to_time, usable_device
from vitops.cli.output import plain_console, with_progress
from vitops.kernels import devices
from vitops.kernels.choice import registry, tuning
from vitops.kernels.choice.tuning_format import Shape
from vitops.kernels.triton import MAX_HEAD_SIZE

_HEAD_SIZES = (64, 72, 80)  # those of nearly every vision tower
_WORKLOADS = ("windows", "mixed")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=usable_device, help="default: the GPU if there is one")
    parser.add_argument(
        "--dtype", action="append", choices=DTYPES, help="may be repeated; default: bfloat16, and on a CPU float32"
    )
    parser.add_argument(
        "--head-size", action="append", type=count_up_to(1024), metavar="N", help="may be repeated; default: 64, 72, 80"
    )
    parser.add_argument("--threads", type=count_up_to(1024), metavar="N", help="on a CPU; default: as PyTorch has it")
    parser.add_argument("--patches", type=count_up_to(10**6), metavar="N", help="scale the images to about N")
    parser.add_argument(
        "--tries", type=count_up_to(1000), default=12, metavar="N", help="tiles to try for each Triton kernel"
    )


def run(arguments: Namespace) -> int:
    """A backend that fails its check is ranked last. A damaged file, or another machine's, is left alone."""
    device = ready_to_time(arguments.device, arguments.threads)
    _check_folder()
    with _keeping_the_file(device):
        console, before = plain_console(), tuning.read_in_full(device)
    registry.check_tuned_names(device)
    dtypes = arguments.dtype or ["bfloat16", *["float32"] * (device.type == "cpu")]
    shapes = list(dict.fromkeys(product(dtypes, arguments.head_size or _HEAD_SIZES)))
    names = [
        each.name for each in registry.backends() if each.name != "reference" and not registry.why_unavailable(each)
    ]
    new = tuning.Tuning()  # It holds only what this run finds, so that it undoes nothing that another saves meanwhile.

    if device.type == "cuda" and "triton" in names:
        from vitops.cli.tune import tiles

        for dtype, size in shapes:
            if size <= MAX_HEAD_SIZE:
                new.tiles[dtype, size] = tiles.best_row(
                    tiles.Trial(device, DTYPES[dtype], size), arguments.tries, console
                )
    elif "triton" in names:  # its interpreter
        names.remove("triton")

    jobs = [Job(work, name, *shape) for shape, work, name in product(shapes, rankings.KERNELS, _WORKLOADS)]
    jobs = [job for job in jobs if job.work != "fused" or job.head_size % 4 == 0]
    # With no rankings, the forward before a backward is as by default.
    with tuning.trying(device, tuning.Tuning({}, before.tiles | new.tiles)):
        results = [
            attention.measure(job, device, {}, names, arguments.patches, runs=9, with_default=False)
            for job in with_progress(jobs, len(jobs), "timing")
        ]
    new.rankings = rankings.of(devices.architecture(device), results)
    _show(console, rankings.timings(devices.architecture(device), results), results)
    if not new.rankings:
        console.print("No two backends take the same call here, so there is nothing to choose.")
    with _keeping_the_file(device):
        console.print(f"Saved in {tuning.add_to_file(device, new)}", soft_wrap=True)
    registry.forget_choices()
    return int(any(entry.status == "failed" for result in results for entry in result.entries))


@contextmanager
def _keeping_the_file(device: torch.device) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"cannot add to {tuning.path(device)}: {error}. Mend or delete it.") from error
    except OSError as error:
        raise UsageError(f"cannot save the results: {error}") from error


def _check_folder() -> None:
    try:
        tuning.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=tuning.folder()).close()
    except OSError as error:
        raise UsageError(f"cannot write in {tuning.folder()} ({error.strerror}): set VITOPS_CACHE") from error


def _show(console: Console, timings: dict[Shape, dict[str, float]], results: list[Result]) -> None:
    headings = "kernel", "dtype", "head size", "segments", "ms, fastest first"
    table = Table(*(Column(each, overflow="fold") for each in headings), box=None, pad_edge=False)
    for shape, totals in timings.items():
        times = (f"{name} {'failed' if each == inf else milliseconds_of(each)}" for name, each in totals.items())
        table.add_row(*map(str, shape[1:]), ", ".join(times))
    console.print(table)
    for result in results:
        for entry in result.entries:
            if entry.status == "failed":
                job = f"{result.work}, {result.workload}, {result.dtype}, head size {result.head_size}"
                console.print(f"{entry.name} failed on {job}, and is ranked last: {entry.note}")
