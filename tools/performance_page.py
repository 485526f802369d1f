"""Rewrite the tables and the chart of docs/performance.md from the runs that are saved in docs/results."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from vitops.cli.bench import report, results
from vitops.cli.bench.jobs import WORKS
from vitops.cli.bench.peers import LOOP
from vitops.cli.bench.results import OURS, Entry, Result, Run
from vitops.cli.bench.tower import STOCK, is_int8

DOCS = Path(__file__).parents[1] / "docs"
PAGE, CHART = DOCS / "performance.md", DOCS / "performance.svg"
_START, _END = "<!-- Written by `make performance-page`, down to the next comment. -->", "<!-- End. -->"
# These words of a file's name say nothing that its rows do not.
_SHOWN_IN_A_ROW = {"cpu", "tower", "trained", "training", "float32"}

# Each result, with what sets its run apart.
Found = Sequence[tuple[Result, str]]


def saved_runs() -> dict[str, Run]:
    """The runs on CPUs, by their files' names. docs/gpu.md describes those on GPUs."""
    paths = sorted((DOCS / "results").glob("cpu*.json"), key=lambda path: path.stem)
    return {path.name: results.load(path) for path in paths}


def page(runs: dict[str, Run]) -> str:
    before, _, rest = PAGE.read_text().partition(_START)
    found = [(result, _variant(name)) for name, run in runs.items() for result in run.results]
    lines = [*_speeds(found), *_memories(found), *_int8_speeds(found)]
    return "\n".join([before + _START, "", *lines, _END + rest.partition(_END)[2]])


def _variant(name: str) -> str:
    """What sets a run apart, such as " (avx2)" for cpu-avx2-trained.json, or nothing."""
    words = [word for word in Path(name).stem.split("-") if word not in _SHOWN_IN_A_ROW]
    return f" ({' '.join(words)})" if words else ""


def _speeds(found: Found) -> Iterator[str]:
    timed = [(result, variant) for result, variant in found if result.work != "memory"]
    rows = [_speed_row(*each) for each in sorted(timed, key=lambda each: (bool(each[0].depth), each[1]))]
    return _table(["work", "inputs", "ms", "of peak", "over the baseline", "over the best peer"], rows)


def _memories(found: Found) -> Iterator[str]:
    figures = [
        f"{report.megabytes(_ours(result).memory_bytes)} MB ({_inputs(result)}){variant}"
        for result, variant in found
        if result.work == "memory"
    ]
    if figures:
        yield from (f"Attention's working memory is {' and '.join(figures)}.", "")


def _int8_speeds(found: Found) -> Iterator[str]:
    towers = [(result, variant, cells) for result, variant in found if (cells := _int8_cells(result))]
    names = list(dict.fromkeys(name for _, _, cells in towers for name in cells))
    rows = [
        [f"{result.workload}, {result.dtype}{variant}", *(cells.get(name, "") for name in names)]
        for result, variant, cells in sorted(towers, key=lambda each: each[1])
    ]
    if rows:
        yield from ("In int8, each cell is the speed over vitops in floats, and then the error:", "")
    yield from _table(["tower", *names], rows)


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield from (f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))
        yield ""


def _ours(result: Result) -> Entry:
    if (ours := result.timed(OURS)) is None:
        raise ValueError(f"vitops was not timed on {result.work}, {result.workload}")
    return ours


def _peers(result: Result) -> list[Entry]:
    timed = [entry for entry in result.entries if entry.status == "timed"]
    return [entry for entry in timed if not entry.name.startswith(OURS) and not is_int8(entry.name)]


def _title(result: Result) -> str:
    return f"{WORKS[result.work]}, {result.workload}"


def _speed_row(result: Result, variant: str) -> list[str]:
    ours, baseline = _ours(result), result.timed(LOOP) or result.timed(STOCK)
    best = min((each for each in _peers(result) if each is not baseline), key=lambda each: each.seconds, default=None)
    over_baseline = f"{baseline.seconds / ours.seconds:.2f}x" if baseline else ""
    over_best = f"{best.seconds / ours.seconds:.2f}x {best.name}" if best else ""
    times = report.milliseconds(ours), report.share_of_peak(result, ours), over_baseline, over_best
    return [_title(result) + variant, _inputs(result), *times]


def _int8_cells(result: Result) -> dict[str, str]:
    return {
        entry.name.split()[0]: f"{_ours(result).seconds / entry.seconds:.2f}x, {entry.error:.1%}"
        for entry in result.entries
        if entry.status == "timed" and is_int8(entry.name)
    }


def _inputs(result: Result) -> str:
    size = f"{result.depth} layers" if result.depth else f"{result.heads}x{result.head_size}"
    return f"{result.dtype}, {size}, {result.tokens:,} tokens"


def draw_chart(runs: dict[str, Run]) -> None:
    """For each job with a loop to compare with, every contender's speed as a multiple of the loop's."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [(name, each, loop) for name, run in runs.items() for each in run.results if (loop := each.timed(LOOP))]
    names = [OURS, *dict.fromkeys(peer.name for _, each, _ in rows for peer in _peers(each) if peer.name != LOOP)]
    figure = Figure(figsize=(8, 1 + 0.65 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.85 / len(names)
    for slot, name in enumerate(names):
        found = [(at, loop, entry) for at, (_, each, loop) in enumerate(rows) if (entry := each.timed(name))]
        places = [at + (slot - (len(names) - 1) / 2) * height for at, _, _ in found]
        bars = axes.barh(places, [loop.seconds / entry.seconds for _, loop, entry in found], height, label=name)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    labels = [f"{_title(each)}\n{each.dtype}, D = {each.head_size}, {name}" for name, each, _ in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("speed, as a multiple of the SDPA loop's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=min(len(names), 4), frameon=False)
    # The same results then give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "vitops", "svg.fonttype": "none"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    all_runs = saved_runs()
    PAGE.write_text(page(all_runs))
    draw_chart(all_runs)
