"""What is timed: the kinds of work, and the plan for each device."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch

from vitops.cli.bench import workloads
from vitops.cli.errors import UsageError

WORKS = {
    "forward": "attention",
    "backward": "backward alone",
    "training": "forward and backward",
    "fused": "rotary and attention",
    "call": "one small call",
    "memory": "working memory",
    "tower": "whole tower",
    "tower-training": "whole tower, forward and backward",
    "tower-video": "whole tower, in pieces",
}
# These bring their own inputs.
_FIXED_WORKLOADS = {"call": ("16 tokens",), "memory": ("4,000 tokens", "40,000 tokens")}


class Job(NamedTuple):
    work: str
    workload: str
    dtype: str = "bfloat16"
    head_size: int = 80
    patches: int | None = None  # in place of the workload's own count

    @property
    def has_peers(self) -> bool:
        return self.work not in ("memory", "tower-training", "tower-video")

    @property
    def is_tower(self) -> bool:
        return self.work.startswith("tower")


_CPU_PLAN = (
    Job("forward", "page"),
    Job("forward", "mixed"),
    Job("forward", "mixed", head_size=72),
    Job("forward", "mixed", "float32"),
    Job("forward", "windows"),
    Job("fused", "windows"),
    Job("training", "mixed"),
    *(Job(work, workload) for work, names in _FIXED_WORKLOADS.items() for workload in names),
)
_GPU_PLAN = (
    *(Job("forward", workload, head_size=size) for workload in workloads.NAMES for size in (72, 80)),
    *(Job("fused", "windows", head_size=size) for size in (72, 80)),
    *(Job("backward", workload, head_size=size) for workload in ("video", "windows") for size in (72, 80)),
    Job("call", "16 tokens"),
    *(Job("fused", workload, patches=count) for workload in ("windows", "page") for count in (256, 1000)),
    *(Job("tower", "page", patches=count) for count in (256, 1000, 4000, None)),
    Job("tower-video", workloads.LONG_VIDEO),
)


def plan(
    device: torch.device,
    works: Sequence[str] | None,
    names: Sequence[str] | None,
    dtypes: Sequence[str] | None,
    head_sizes: Sequence[int] | None,
) -> list[Job]:
    if not (works or names or dtypes or head_sizes):
        return list(_CPU_PLAN if device.type == "cpu" else _GPU_PLAN)
    jobs = []
    for work, dtype, size in product(works or ["forward"], dtypes or ["bfloat16"], head_sizes or [80]):
        if work == "fused" and size % 4:
            raise UsageError(f"2-D rotary needs a head size that is a multiple of 4, got {size}")
        if workloads.TILES in (names or ()) and not work.startswith("tower"):
            raise UsageError(f"--workload {workloads.TILES} is a tower, so it does not go with --work {work}")
        if work == "tower-video":
            jobs.append(Job(work, workloads.LONG_VIDEO, dtype))
        elif work.startswith("tower"):  # whose head size is the model's
            jobs += [Job(work, workload, dtype) for workload in names or ["page"]]
        else:
            jobs += [Job(work, name, dtype, size) for name in _FIXED_WORKLOADS.get(work) or names or workloads.NAMES]
    return list(dict.fromkeys(jobs))
