"""The tables that `vitops bench` prints."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Column, Table

from vitops.cli.bench import rankings
from vitops.cli.bench.jobs import WORKS
from vitops.cli.bench.results import OURS, Entry, Machine, Result, Run
from vitops.cli.bench.tower import is_int8
from vitops.cli.bench.workloads import TRAINED


def describe_machine(machine: Machine) -> str:
    threads = f", {machine.threads} thread{'s' * (machine.threads > 1)}" if machine.architecture == "cpu" else ""
    software = "; ".join(f"{name}: {version}" for name, version in machine.software.items())
    return f"{machine.device}{threads}. A copy moves {machine.copy_bytes_per_second / 1e9:,.0f} GB/s. {software}."


def describe_inputs(result: Result) -> str:
    if result.depth:
        weights = "trained" if result.workload == TRAINED else "random"
        return f"{result.dtype}, {result.tokens:,} patches, {result.depth} layers, {weights} weights"
    shape = f"{result.heads} head{'s' * (result.heads > 1)} of {result.head_size}"
    return (
        f"{result.dtype}, {shape}, {result.tokens:,} tokens in {result.segments} segment{'s' * (result.segments > 1)}"
    )


def milliseconds(entry: Entry) -> str:
    return milliseconds_of(entry.seconds)


def milliseconds_of(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def share_of_peak(result: Result, entry: Entry) -> str:
    if not result.flops or not result.peak_flops or is_int8(entry.name):
        return ""
    return f"{result.flops / entry.seconds / result.peak_flops:.0%}"


def megabytes(count: float | None) -> str:
    return "" if count is None else f"{count / 1e6:,.1f}"


def inputs_in_float32(result: Result) -> int:
    """The bytes that bound working memory."""
    return 3 * 4 * result.tokens * result.heads * result.head_size


def show_machine(console: Console, machine: Machine, absent: Mapping[str, str]) -> None:
    console.print(describe_machine(machine))
    for name, reason in absent.items():
        console.print(f"{name} is left out: {reason}")
    console.print("The ratio is a row's time over that of vitops. MB is the peak beyond inputs and outputs.")


def show_result(console: Console, machine: Machine, result: Result) -> None:
    unit, scale = ("GFLOP/s", 1e9) if machine.architecture == "cpu" else ("TFLOP/s", 1e12)
    headers = "ms", "spread", unit, "of peak", *(["error"] if result.depth else ["GB/s", "of copy"]), "MB", "ratio"
    columns = [Column(header, justify="right", no_wrap=True) for header in headers]
    table = Table(Column("", overflow="fold"), *columns, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    ours = result.timed(OURS)
    for entry in result.entries:
        if entry.status == "timed":
            traffic = (result.bytes or 0) / entry.seconds
            rates = f"{traffic / 1e9:,.1f}", f"{traffic / machine.copy_bytes_per_second:.0%}"
            table.add_row(
                entry.name,
                milliseconds(entry),
                f"{entry.spread:.0%}" if entry.runs > 1 else "1 run",
                f"{result.flops / entry.seconds / scale:,.1f}" if result.flops else "",
                share_of_peak(result, entry),
                *([f"{entry.error:.1%}"] if result.depth else rates if traffic else ["", ""]),
                megabytes(entry.memory_bytes),
                f"{entry.seconds / ours.seconds:.2f}" if ours else "",
            )
    peak = f"; peak {result.peak_flops / scale:,.0f} {unit}" if result.peak_flops else ""
    console.print(f"\n{WORKS[result.work]}, {result.workload}: {describe_inputs(result)}{peak}", style="bold")
    console.print(table)
    if result.work == "memory":
        console.print(f"q, k and v in float32 take {megabytes(inputs_in_float32(result))} MB")
    for entry in result.entries:
        if entry.note:
            console.print(
                f"{entry.name}, {'fastest setting' if entry.status == 'timed' else entry.status}: {entry.note}"
            )


def show_rankings(console: Console, run: Run) -> None:
    rows = rankings.of(run.machine.architecture, run.results)
    console.print("\nFastest first. `vitops tune` saves such rows:" if rows else "\nNo two backends were timed.")
    for shape, names in rows.items():
        console.print(f"    Shape{tuple(shape)}: {names},".replace("'", '"'), soft_wrap=True)
