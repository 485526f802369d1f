"""Check and time each backend on this machine, and save the winners for the default choice to follow."""

import tempfile
from argparse import ArgumentParser, Namespace
from itertools import product

from rich.console import Console
from rich.table import Table

from vitops.cli.bench import attention, rankings
from vitops.cli.bench.jobs import Job
from vitops.cli.bench.results import Result
from vitops.cli.errors import UsageError
from vitops.cli.options import DTYPES, count_up_to, ready_to_time, usable_device
from vitops.cli.output import plain_console, with_progress
from vitops.kernels import devices
from vitops.kernels.choice import registry, tuning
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
    device = ready_to_time(arguments.device, arguments.threads)
    _check_folder()
    console, before = plain_console(), tuning.current(device)
    dtypes = arguments.dtype or ["bfloat16", *["float32"] * (device.type == "cpu")]
    shapes = list(dict.fromkeys(product(dtypes, arguments.head_size or _HEAD_SIZES)))
    names = [
        each.name for each in registry.backends() if each.name != "reference" and not registry.why_unavailable(each)
    ]
    tuned = tuning.Tuning({}, dict(before.tiles))  # with no rankings, the forward before a backward is as by default

    if device.type == "cuda" and "triton" in names:
        from vitops.cli.tune import tiles

        for dtype, size in shapes:
            if size <= MAX_HEAD_SIZE:
                tuned.tiles[dtype, size] = tiles.best_row(
                    tiles.Trial(device, DTYPES[dtype], size), arguments.tries, console
                )
    elif "triton" in names:  # its interpreter
        names.remove("triton")

    jobs = [Job(work, name, *shape) for shape, work, name in product(shapes, rankings.KERNELS, _WORKLOADS)]
    jobs = [job for job in jobs if job.work != "fused" or job.head_size % 4 == 0]
    with tuning.trying(device, tuned):
        results = [
            attention.measure(job, device, {}, names, arguments.patches, runs=9, with_default=False)
            for job in with_progress(jobs, len(jobs), "timing")
        ]
    measured = rankings.of(devices.architecture(device), results)
    tuned.rankings = before.rankings | measured
    _show(console, measured, results)
    try:
        console.print(f"Saved in {tuning.save(device, tuned)}", soft_wrap=True)
    except OSError as error:
        raise UsageError(f"cannot save the results: {error}") from error
    registry.forget_choices()
    return int(any(entry.status == "failed" for result in results for entry in result.entries))


def _check_folder() -> None:
    try:
        tuning.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=tuning.folder()).close()
    except OSError as error:
        raise UsageError(f"cannot write in {tuning.folder()} ({error.strerror}): set VITOPS_CACHE") from error


def _show(console: Console, measured: dict[tuning.Shape, tuple[str, ...]], results: list[Result]) -> None:
    table = Table("kernel", "dtype", "head size", "segments", "fastest first", box=None, pad_edge=False)
    for shape, names in measured.items():
        table.add_row(*map(str, shape[1:]), ", ".join(names))
    console.print(table if measured else "No two backends take the same call here, so there is nothing to choose.")
    for result in results:
        for entry in result.entries:
            if entry.status == "failed":
                job = f"{result.work}, {result.workload}, {result.dtype}, head size {result.head_size}"
                console.print(f"{entry.name} failed on {job}, and is ranked last: {entry.note}")
