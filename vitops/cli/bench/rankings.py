"""The order of the backends on each shape of call, from a benchmark's results."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf

from vitops.cli.bench.results import OURS, Result
from vitops.kernels.choice.measured import shape_of
from vitops.kernels.choice.tuning_format import Shape

KERNELS = {"forward": "attention", "fused": "rotary_attention", "backward": "attention_backward"}


def of(architecture: str, results: Sequence[Result]) -> dict[Shape, tuple[str, ...]]:
    """The forced backends by their total time, among those that took all of a shape's jobs. One that failed is last."""
    return {shape: tuple(totals) for shape, totals in timings(architecture, results).items() if len(totals) > 1}


def timings(architecture: str, results: Sequence[Result]) -> dict[Shape, dict[str, float]]:
    """The total seconds of each backend, fastest first. Those of one that failed are infinite."""
    times: dict[Shape, list[dict[str, float]]] = defaultdict(list)
    for result in results:
        if result.work in KERNELS:
            sizes = result.head_size, result.tokens, result.segments
            forced = [each for each in result.entries if each.status != "skipped" and each.name.startswith(f"{OURS} ")]
            seconds = {each.name.removeprefix(f"{OURS} "): each.seconds or inf for each in forced}
            times[shape_of(architecture, KERNELS[result.work], result.dtype, *sizes)].append(seconds)
    rows = {}
    for shape, jobs in times.items():
        totals = {name: sum(job[name] for job in jobs) for name in jobs[0] if all(name in job for job in jobs)}
        rows[shape] = dict(sorted(totals.items(), key=lambda each: each[1]))
    return rows
