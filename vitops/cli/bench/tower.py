"""Time a whole tower: compiled by vitops, in floats and in int8, against its stock settings and other runtimes."""

import copy
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import vitops
from vitops.cli.bench import machine
from vitops.cli.bench.jobs import Job
from vitops.cli.bench.peers import Peer
from vitops.cli.bench.peers.peer import Runner
from vitops.cli.bench.race import Race, Settings, Work, relative_error
from vitops.cli.bench.results import OURS, Result
from vitops.cli.errors import UsageError
from vitops.cli.options import DTYPES
from vitops.kernels.flash import versions

if TYPE_CHECKING:
    from vitops.cli.bench.subjects import Subject

STOCK = "stock sdpa"
INT8 = f"{OURS} int8"

# Against the stock tower in the same dtype, after up to 32 layers of rounding.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 2e-3}
_INT8_TOLERANCE = 0.15
_SECONDS_EACH = 20
_PIECE_ON_A_GPU = 16_384


def is_int8(name: str) -> bool:
    return name.endswith(" int8")


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise UsageError(
            "the tower needs transformers: pip install '.[transformers]' in a clone, or choose another --work"
        )


def measure(
    job: Job, device: torch.device, peers: Mapping[str, Peer], depth: int, patches: int | None, runs: int
) -> Result:
    from vitops.cli.bench import subjects  # imports Dynamo

    return race(job, subjects.of(job.workload, DTYPES[job.dtype], device, depth, patches), peers, runs)


def race(job: Job, subject: "Subject", peers: Mapping[str, Peer], runs: int) -> Result:
    dtype, device, trains = DTYPES[job.dtype], subject.inputs[0].device, job.work == "tower-training"
    changes = _splits(device) if job.work == "tower-video" else _changes(device, trains)
    contenders: dict[str, Settings] = {
        name: {"": partial(_prepare, subject, change, trains)} for name, change in changes.items()
    }
    subject = replace(subject, fixed=cache(subject.fixed))  # The peers share one.
    for name, peer in peers.items() if job.has_peers else ():
        if peer.whole_model:
            contenders[name] = {"": partial(_prepare_peer, subject, peer.whole_model)}
        if peer.int8_models:
            contenders[f"{name} int8"] = {
                key: partial(_prepare_peer, subject, x) for key, x in peer.int8_models.items()
            }
    # A peer's int8 is timed whatever its error, which is shown beside it.
    tolerances = {name: math.inf for name in contenders if is_int8(name)} | {INT8: _INT8_TOLERANCE}

    reference: list[Tensor] = []

    def error_of(results: Sequence[Tensor]) -> float:
        reference[:] = reference or [x.clone() for x in results]  # the stock tower runs first
        return max(relative_error(result, right) for result, right in zip(results, reference, strict=True))

    torch.compiler.reset()
    peak = machine.peak_flops(dtype, device)
    entries = Race(device, error_of, _TOLERANCES[dtype], runs, _SECONDS_EACH, tolerances).run(contenders)
    if entries[0].status != "timed":
        raise UsageError(f"the stock tower does not run here, so nothing can be checked against it: {entries[0].note}")
    entries.sort(key=lambda entry: entry.name != OURS)
    lengths, head_size = subject.lengths[-1], subject.stock.config.hidden_size // subject.heads
    sizes = subject.heads, head_size, sum(lengths), len(lengths), len(subject.blocks)
    peak = peak and max(peak, machine.peak_flops(dtype, device) or 0)
    return Result(job.work, job.workload, job.dtype, *sizes, None if trains else subject.flops, None, peak, entries)


def _changes(device: torch.device, trains: bool) -> dict[str, Callable[[Any], Any]]:
    changes: dict[str, Callable[[Any], Any]] = {STOCK: lambda tower: tower, OURS: vitops.compile}
    if device.type == "cuda":
        for version in versions.ALL:
            if not isinstance(versions.load(version), str):
                changes[f"stock flash-attn {version.number}"] = partial(_using, f"flash_attention_{version.number}")
        changes[f"{STOCK}, compiled"] = torch.compile
        changes[f"{OURS} reduce-overhead"] = partial(vitops.compile, mode="reduce-overhead")
    elif not trains:
        changes[INT8] = lambda tower: vitops.compile(vitops.quantize(tower))
        if find_spec("torchao"):
            changes["torchao int8"] = _with_torchao
    return changes


def _splits(device: torch.device) -> dict[str, Callable[[Any], Any]]:
    def split(tower: Any) -> Any:  # On a CPU, `compile` cuts a long video by itself.
        return vitops.compile(tower if device.type == "cpu" else vitops.split(tower, max_patches=_PIECE_ON_A_GPU))

    return {STOCK: lambda tower: tower, OURS: split, f"{OURS} unsplit": unsplit}


def unsplit(tower: Any) -> Any:
    return vitops.split(vitops.compile(tower), max_patches=sys.maxsize)


def _using(implementation: str, tower: Any) -> Any:
    tower.set_attn_implementation(implementation)
    return tower


def _with_torchao(tower: Any) -> Any:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    blocks = tower.blocks if hasattr(tower, "blocks") else tower.encoder.layers
    quantize_(blocks, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return vitops.compile(tower)


def _prepare(subject: "Subject", change: Callable[[Any], Any], trains: bool) -> Work:
    tower = change(copy.deepcopy(subject.stock))

    @torch.set_grad_enabled(trains)
    def work() -> Sequence[Tensor]:
        outputs = list(tower(*subject.inputs).values())
        if not trains:
            return outputs
        # The first weight's gradient has come through every layer.
        return [outputs[-1].detach(), torch.autograd.grad(outputs[-1].sin().sum(), list(tower.parameters()))[0]]

    if subject.inputs[0].is_cuda:  # a CUDA graph is recorded in the second call
        work()
    return work


def _prepare_peer(subject: "Subject", build: Callable[..., Runner]) -> Work:
    pixels = subject.inputs[0]
    with torch.no_grad():
        run = build(subject.fixed().eval(), pixels.float(), pixels.dtype)
    return partial(run, pixels.float())
