"""Check each contender, find its fastest setting, then time them all in turns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median, quantiles

import torch
from torch import Tensor

from vitops.cli.bench import meters
from vitops.cli.bench.results import OURS, Entry
from vitops.cli.errors import first_line
from vitops.cli.memory import is_out_of_memory
from vitops.kernels.choice.registry import BackendDeclinedError

Work = Callable[[], Sequence[Tensor]]
# Each setting of a contender, by name, and how to prepare it. Preparing is not timed.
Settings = Mapping[str, Callable[[], Work]]

_MIN_WALL_SAMPLE = 0.01  # shorter calls are timed in batches


class UnsuitedError(Exception):
    """A contender cannot do this work. The message says why."""


@dataclass
class _Runner:
    entry: Entry
    work: Work
    trial_seconds: float
    samples: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Race:
    device: torch.device
    error_of: Callable[[Sequence[Tensor]], float]
    tolerance: float
    max_runs: int
    seconds_each: float = 2.0  # after which a contender is timed no more
    own_tolerances: Mapping[str, float] = field(default_factory=dict)  # by contender

    def run(self, contenders: Mapping[str, Settings]) -> list[Entry]:
        fastest = [self._fastest(name, settings) for name, settings in contenders.items()]
        runners = [each for each in fastest if isinstance(each, _Runner)]
        # In turns, so that a change in the machine's speed meets every contender alike.
        for turn in range(self.max_runs):
            for runner in runners:
                if (turn + 1) * runner.trial_seconds <= self.seconds_each:
                    runner.samples.append(self._sample(runner.work, min([runner.trial_seconds, *runner.samples])))
        for runner in runners:
            samples = runner.samples or [runner.trial_seconds]
            runner.entry.seconds, runner.entry.runs = median(samples), len(samples)
            if len(samples) > 1:
                low, _, high = quantiles(samples, method="inclusive")
                runner.entry.spread = (high - low) / runner.entry.seconds
        return [each.entry if isinstance(each, _Runner) else each for each in fastest]

    def _fastest(self, name: str, settings: Settings) -> _Runner | Entry:
        trials = [self._trial(name, setting, prepare) for setting, prepare in settings.items()]
        runners = [each for each in trials if isinstance(each, _Runner)]
        if len(runners) < 2:
            return runners[0] if runners else trials[0]
        return min(runners, key=lambda each: min(each.trial_seconds, self._sample(each.work, each.trial_seconds)))

    def _trial(self, name: str, setting: str, prepare: Callable[[], Work]) -> _Runner | Entry:
        """The first call compiles, and is checked. The second shows the memory and the rough time."""
        try:
            work = prepare()
            error, tolerance = self.error_of(work()), self.own_tolerances.get(name, self.tolerance)
            if not error <= tolerance:  # NaN too
                return Entry(name, "failed", f"wrong: its error is {error:.3g}, over {tolerance:g}")
            outputs: list[Tensor] = []
            with meters.memory_growth(self.device) as growth:
                seconds = meters.wall_seconds(lambda: outputs.extend(work()), self.device)
                peak = growth()
        except (UnsuitedError, BackendDeclinedError) as reason:
            return Entry(name, "skipped", str(reason))
        except Exception as reason:  # a peer may fail in any way, and the others still run
            if name == OURS and is_out_of_memory(reason):
                raise
            return Entry(name, "failed", f"{type(reason).__name__}: {first_line(reason)}")
        memory = None if peak is None else max(peak - sum(x.nbytes for x in outputs), 0)
        return _Runner(Entry(name, "timed", setting, error=error, memory_bytes=memory), work, seconds)

    def _sample(self, work: Work, rough_seconds: float) -> float:
        return meters.wall_seconds(work, self.device, calls=max(int(_MIN_WALL_SAMPLE / rough_seconds), 1))


def relative_error(result: Tensor, expected: Tensor) -> float:
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()
