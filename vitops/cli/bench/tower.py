"""Time Qwen2.5-VL-3B's tower, with random weights: compiled by vitops, against its stock settings."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import vitops
from vitops.cli.bench import workloads
from vitops.cli.bench.jobs import Job
from vitops.cli.bench.race import Race, Settings, Work, relative_error
from vitops.cli.bench.results import OURS, Result
from vitops.cli.errors import UsageError
from vitops.cli.options import DTYPES
from vitops.cli.towers import random_inputs, random_tower
from vitops.kernels.flash import versions

STOCK = "stock sdpa"

# Against the stock tower in the same dtype, after up to 32 layers of rounding.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 2e-3}


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise UsageError(
            "the tower needs transformers: pip install '.[transformers]' in a clone, or choose another --work"
        )


def measure(job: Job, device: torch.device, depth: int, patches: int | None, runs: int) -> Result:
    dtype = DTYPES[job.dtype]
    stock = random_tower(depth, dtype, device)
    grid = workloads.scaled(workloads.GPU_GRIDS[job.workload], patches)
    inputs = random_inputs(stock, grid)

    changes: dict[str, Callable[[Any], Any]] = {STOCK: lambda tower: tower, OURS: vitops.compile}
    if device.type == "cuda":
        for version in versions.ALL:
            if not isinstance(versions.load(version), str):
                changes[f"stock flash-attn {version.number}"] = partial(_using, f"flash_attention_{version.number}")
        changes[f"{STOCK}, compiled"] = torch.compile
        changes[f"{OURS} reduce-overhead"] = partial(vitops.compile, mode="reduce-overhead")
    contenders: dict[str, Settings] = {
        name: {"": partial(_prepare, stock, change, inputs)} for name, change in changes.items()
    }

    reference: list[Tensor] = []

    def error_of(results: Sequence[Tensor]) -> float:
        reference[:] = reference or results  # the stock tower runs first
        return max(map(relative_error, results, reference))

    torch.compiler.reset()
    entries = Race(device, error_of, _TOLERANCES[dtype], runs).run(contenders)
    if entries[0].status != "timed":
        raise UsageError(f"the stock tower does not run here, so nothing can be checked against it: {entries[0].note}")
    entries.sort(key=lambda entry: entry.name != OURS)
    sizes = stock.config.num_heads, job.head_size, len(inputs[0]), sum(frames for frames, _, _ in grid), depth
    return Result(job.work, job.workload, job.dtype, *sizes, flops=None, bytes=None, peak_flops=None, entries=entries)


def _using(implementation: str, tower: Any) -> Any:
    tower.set_attn_implementation(implementation)
    return tower


def _prepare(stock: Any, change: Callable[[Any], Any], inputs: Sequence[Tensor]) -> Work:
    tower = change(copy.deepcopy(stock))

    @torch.no_grad()
    def work() -> Sequence[Tensor]:
        outputs = tower(*inputs)
        return outputs.last_hidden_state, outputs.pooler_output

    if inputs[0].is_cuda:  # a CUDA graph is recorded in the second call
        work()
    return work
