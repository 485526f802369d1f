"""One check, and how many of them are run."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Literal

import torch

from vitops.cli.errors import first_line
from vitops.kernels.choice.registry import BackendDeclinedError
from vitops.kernels.triton import proof
from vitops.testing._triton_interpreter import repaired

Status = Literal["passed", "failed", "declined"]


class NotApplicableError(Exception):
    """A check cannot be made here. The message says why."""


@dataclass(frozen=True)
class Task:
    backend: str
    device: torch.device
    dtype: torch.dtype
    group: str  # "forward", "backward", "as in a tower", "a step", "opcheck" or "on a GPU"
    name: str
    check: Callable[[], None]  # raises unless all is well; can be pickled


@dataclass(frozen=True)
class Outcome:
    task: Task
    status: Status
    reason: str = ""


def run_all(tasks: Sequence[Task], jobs: int) -> Iterator[Outcome]:
    if jobs == 1:
        yield from (Outcome(task, *_run(task)) for task in tasks)
        return
    # A process that has used CUDA cannot be forked.
    pool = ProcessPoolExecutor(jobs, get_context("spawn"), initializer=torch.set_num_threads, initargs=(1,))
    try:
        for task, future in [(task, pool.submit(_run, task)) for task in tasks]:
            try:
                yield Outcome(task, *future.result())
            except BrokenProcessPool:
                yield Outcome(task, "failed", "a process died before this check ended; --jobs 1 shows where")
    finally:
        pool.shutdown(cancel_futures=True)


def _run(task: Task) -> tuple[Status, str]:
    """Triton declines every call once a kernel has failed its proof. Other backends then serve, but it is a failure."""
    earlier = len(proof.failures)
    status, reason = _outcome_of(task)
    # Triton also serves the kernels that another backend lacks, such as its rotary.
    has_met_a_failure = len(proof.failures) > (0 if task.backend in ("triton", "default") else earlier)
    if has_met_a_failure and status != "failed":
        return "failed", f"triton {next(iter(proof.failures.values()))}"
    return status, reason


def _outcome_of(task: Task) -> tuple[Status, str]:
    try:
        with repaired():
            task.check()
    except BackendDeclinedError as error:
        return "declined", str(error).partition(": ")[2]
    except NotApplicableError as error:
        return "declined", str(error)
    except AssertionError as error:
        return "failed", str(error).strip() or first_line(error)
    except Exception as error:  # a kernel that raises fails this check, and the others still run
        return "failed", "\n".join([f"{type(error).__name__}: {first_line(error)}", *getattr(error, "__notes__", ())])
    return "passed", ""
