"""Each way of running a model does the whole job, as a user's program would: in a process of its own."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import vitops
from vitops._internals.torch import compile_error, dynamo_counters
from vitops.cli.demo.photos import Photo
from vitops.cli.demo.reading import Reading, prepare, read
from vitops.cli.demo.subject import load_subject
from vitops.cli.errors import UsageError, first_line
from vitops.cli.output import quieten_libraries

STOCK, PATCH, COMPILE, INT8 = "stock", "patch", "compile", "compile, int8"
# With `fullgraph`, a block that cannot be compiled is an error, and is not timed under the wrong heading.
_CALLS: dict[str, Callable[[Any], Any]] = {
    STOCK: lambda model: model,
    PATCH: vitops.patch,
    COMPILE: lambda model: vitops.compile(model, fullgraph=True),
    INT8: lambda model: vitops.compile(vitops.quantize(model, decoders=True), fullgraph=True),
}
# Inductor keeps its precompiled headers under the temporary folder, wherever its cache is.
_CACHE_FOLDERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


@dataclass(frozen=True)
class Job:
    model: str
    dtype: torch.dtype
    device: torch.device
    pages: list[Photo]
    prompt: str
    max_tokens: int


@dataclass(frozen=True)
class Outcome:
    start_up_seconds: float  # This is our call, and how much longer the model's first use takes than its second.
    readings: list[Reading]  # There is one for each page.


def in_new_process(way: str, job: Job) -> Outcome:
    """Its compile cache is empty, so no way gains from what another has imported or compiled."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
        mock.patch.dict(os.environ, dict.fromkeys(_CACHE_FOLDERS, cache)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quieten_libraries) as pool,
    ):
        try:
            return pool.submit(do_job, way, job).result()
        except BrokenExecutor as error:
            raise UsageError(f"the process that timed {way} was ended, perhaps for lack of memory") from error


def do_job(way: str, job: Job) -> Outcome:
    subject = load_subject(job.model, job.dtype, job.device)
    # One tile pays the same start-up as a page of many, in a fraction of the time.
    tile = prepare(subject, job.pages[0], job.prompt, do_image_splitting=False)
    try:
        start = time.perf_counter()
        model = _CALLS[way](subject.model)
        read(model, tile, 2)
        start_up = time.perf_counter() - start - read(model, tile, 2).seconds
        readings = []
        for page in job.pages:
            reading, compiling = _read_warm(model, prepare(subject, page, job.prompt), job.max_tokens)
            readings.append(reading)
            start_up += compiling
    except compile_error.get() as error:
        cause = first_line(getattr(error, "inner_exception", error))
        raise UsageError(f"torch.compile does not work on {job.device} here: {cause}") from error
    return Outcome(max(start_up, 0), readings)


def _read_warm(model: Any, inputs: Any, max_tokens: int) -> tuple[Reading, float]:
    """A reading with no compiling in it, and the seconds of any that this page needed first."""
    stats = dynamo_counters.get()["stats"]
    graphs, first = stats["unique_graphs"], read(model, inputs, max_tokens)
    if stats["unique_graphs"] == graphs:
        return first, 0
    second = read(model, inputs, max_tokens)
    return second, first.seconds_to_first_token - second.seconds_to_first_token
