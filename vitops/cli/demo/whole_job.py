"""What each way of running a model gains on the whole job, and when its start-up has been repaid."""

from collections.abc import Callable
from difflib import SequenceMatcher
from math import ceil
from operator import attrgetter
from statistics import mean
from typing import Any

from rich.table import Column, Table

from vitops.cli.demo import contenders
from vitops.cli.demo.contenders import COMPILE, INT8, PATCH, STOCK, Job, Outcome
from vitops.cli.demo.reading import Reading
from vitops.cli.output import plain_console

_NOISE = 0.03  # Two timings of the same work differ by about this fraction.
_STAGES: dict[str, Callable[[Reading], float]] = {
    "tower": attrgetter("seconds_in_tower"),
    "first token": attrgetter("seconds_to_first_token"),
    "whole page": attrgetter("seconds"),
}
_METHOD = (
    "Each column is one run, in a new process with an empty compile cache. Start-up is paid once, on top of the pages: "
    "the vitops call, and what the first use takes beyond the second. A filled cache shortens it. The break-even "
    "counts the time saved on whole pages. "
    f'"Never" means that it saves less than {_NOISE:.0%} of that time.'
)


def show_whole_job(job: Job, processor: Any, with_int8: bool) -> None:
    console, progress = plain_console(), plain_console(stderr=True)
    ways, found = [STOCK, PATCH, COMPILE, *[INT8] * with_int8], {}
    for way in reversed(ways):  # A compiler that does not work then shows at once.
        progress.print(f"timing {way}", style="dim")
        found[way] = contenders.in_new_process(way, job)
    outcomes = {way: found[way] for way in ways}
    for index, page in enumerate(job.pages):
        stock = outcomes[STOCK].readings[index].tokens
        console.print(f"\n{page.label}, as stock reads it:", style="bold")
        console.print(_as_text(stock, processor).strip(), end="\n\n", soft_wrap=True)
        for way, outcome in outcomes.items():
            for change in _changes(stock, outcome.readings[index].tokens):
                theirs, ours = (_as_text(each, processor) for each in change)
                console.print(f"{way} has {ours!r} where stock has {theirs!r}", soft_wrap=True)
    console.print(_table(job, outcomes))
    if any(reading.is_cut_short for outcome in outcomes.values() for reading in outcome.readings):
        console.print(f"A page was cut short at --max-tokens {job.max_tokens}, so its whole time would be longer.")
    console.print(_METHOD)


def break_even(ours: Outcome, other: Outcome) -> str:
    """The number of pages from which `ours` has taken less time in all."""
    before, after = (mean(each.seconds for each in outcome.readings) for outcome in (other, ours))
    if before - after <= _NOISE * before:
        return "never"
    pages = max(ceil((ours.start_up_seconds - other.start_up_seconds) / (before - after)), 1)
    return f"{pages:,} page{'s' * (pages > 1)}"


def _table(job: Job, outcomes: dict[str, Outcome]) -> Table:
    table = Table(Column("", overflow="fold"), *(Column(way, justify="right", overflow="fold") for way in outcomes))
    for index, page in enumerate(job.pages):
        stock, *others = readings = [each.readings[index] for each in outcomes.values()]
        if len(job.pages) > 1:
            table.add_row(page.label, style="bold")
        for stage, seconds in _STAGES.items():
            gains = (f"{seconds(each):.1f} s {seconds(stock) / seconds(each):.2f}x" for each in others)
            table.add_row(stage, f"{seconds(stock):.1f} s", *gains)
        table.add_row("tokens", *(f"{len(each.tokens)}{', cut' * each.is_cut_short}" for each in readings))
        same = (_sameness(stock.tokens, each.tokens) for each in others)
        table.add_row("same text", "-", *same, end_section=True)
    table.add_row("start-up", *(f"{each.start_up_seconds:.1f} s" for each in outcomes.values()))
    for position, rival in enumerate((STOCK, PATCH), start=1):
        pages = (break_even(each, outcomes[rival]) for each in list(outcomes.values())[position:])
        table.add_row(f"beats {rival} after", *"-" * position, *pages)
    return table


def _sameness(stock: list[int], ours: list[int]) -> str:
    count = sum(max(map(len, change)) for change in _changes(stock, ours))
    return f"no: {count} token{'s' * (count > 1)}" if count else "yes"


def _changes(stock: list[int], ours: list[int]) -> list[tuple[list[int], list[int]]]:
    """Each run of stock's tokens that ours lack, with what they have in its place."""
    edits = SequenceMatcher(None, stock, ours, autojunk=False).get_opcodes()
    return [(stock[start:end], ours[first:last]) for kind, start, end, first, last in edits if kind != "equal"]


def _as_text(tokens: list[int], processor: Any) -> str:
    # A page can make the model write anything, and none of it may drive the terminal.
    return "".join(each for each in processor.decode(tokens) if each.isprintable() or each.isspace())
