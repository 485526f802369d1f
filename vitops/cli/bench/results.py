"""What a benchmark run found, and its saved form."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from vitops.cli.errors import UsageError

FORMAT = 1
OURS = "vitops"  # the default choice's entry; a forced backend's is "vitops NAME"


@dataclass
class Machine:
    device: str  # the chip's name
    architecture: str  # "cpu", or such as "sm_90"
    threads: int
    software: dict[str, str]
    copy_bytes_per_second: float  # read plus written


@dataclass
class Entry:
    """One contender on one job. It has figures only if it was timed."""

    name: str
    status: Literal["timed", "skipped", "failed"]
    note: str = ""  # its fastest setting, or why it was not timed
    seconds: float = 0  # the median
    spread: float = 0  # between the quartiles, relative to the median
    runs: int = 0
    error: float = 0  # relative to the reference, in the 2-norm
    memory_bytes: int | None = None  # at the peak, beyond inputs and outputs


@dataclass
class Result:
    work: str
    workload: str
    dtype: str
    heads: int
    head_size: int
    tokens: int
    segments: int
    depth: int | None  # of a tower
    flops: float | None  # that the work needs at the least
    bytes: float | None  # likewise
    peak_flops: float | None  # a second, measured beside this job
    entries: list[Entry]

    def timed(self, name: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.name == name and entry.status == "timed"), None)


@dataclass
class Run:
    machine: Machine
    results: list[Result]


def save(run: Run, path: Path) -> None:
    with _writing(path):
        path.write_text(json.dumps({"format": FORMAT, **asdict(run)}, indent=1) + "\n")


def check_writable(path: Path) -> None:
    """It leaves the path as it was."""
    with _writing(path):
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write --json {path}: {error.strerror}") from error


def load(path: Path) -> Run:
    saved = json.loads(path.read_text())
    if saved.get("format") != FORMAT:
        raise ValueError(f"{path} has format {saved.get('format')!r}, and this version reads format {FORMAT}")
    results = [Result(**each | {"entries": [Entry(**entry) for entry in each["entries"]]}) for each in saved["results"]]
    return Run(Machine(**saved["machine"]), results)
