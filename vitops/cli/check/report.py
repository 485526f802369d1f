"""The tables that `vitops check` and `vitops opcheck` print."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Column, Table

from vitops.cli.check.tasks import Outcome, Status
from vitops.cli.output import plain_console
from vitops.kernels.devices import architecture

_STATUSES = ("passed", "failed", "declined")
_EXAMPLES = 3


def show(outcomes: Sequence[Outcome], unavailable: Mapping[str, str]) -> None:
    console = plain_console()
    declined = _reasons(outcomes, "declined")
    for name, reason in unavailable.items():
        declined.add_row(name, f"unavailable: {reason}", "all")
    for table in (declined, _counts(outcomes), _reasons(outcomes, "failed")):
        if table.row_count:
            console.print(table)
    totals = Counter(str(outcome.status) for outcome in outcomes)
    console.print(", ".join(f"{totals[status]} {status}" for status in _STATUSES))


def _dtype(outcome: Outcome) -> str:
    return str(outcome.task.dtype).removeprefix("torch.")


def _counts(outcomes: Sequence[Outcome]) -> Table:
    counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        task = outcome.task
        counts[task.backend, architecture(task.device), _dtype(outcome), task.group][outcome.status] += 1
    numbers = [Column(status, justify="right") for status in _STATUSES]
    table = Table("backend", "device", "dtype", "checks", *numbers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row, count in counts.items():
        table.add_row(*row, *(str(count[status]) for status in _STATUSES), style="red" if count["failed"] else None)
    return table


def _reasons(outcomes: Sequence[Outcome], status: Status) -> Table:
    """One row for each backend and reason. A fault that spoils the device gives many checks the same one."""
    names = defaultdict(list)
    for outcome in outcomes:
        if outcome.status == status:
            task = outcome.task
            names[task.backend, outcome.reason].append(f"{task.name} ({_dtype(outcome)}, {task.group})")
    columns = [Column(header, overflow="fold") for header in ("backend", f"{status} because", "checks")]
    table = Table(*columns, box=box.SIMPLE_HEAD)
    shown = _EXAMPLES if status == "failed" else 1
    for row, each in names.items():
        table.add_row(*row, "; ".join(each[:shown]) + (f" and {len(each) - shown} more" if len(each) > shown else ""))
    return table
