"""Check every backend of this machine against float64."""

import os
import sys
from argparse import ArgumentParser, Namespace

import torch

from vitops.cli.check import plan, report, tasks
from vitops.cli.errors import UsageError
from vitops.cli.options import DTYPES, available_backend, chosen_dtypes, count_up_to, default_device, usable_device
from vitops.cli.output import with_progress
from vitops.kernels.choice import registry
from vitops.testing import CASES

# On a GPU most of the time goes to compiling Triton kernels, which takes a core each.
_MAX_DEFAULT_JOBS = 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", action="append", metavar="NAME", help="check only this one; may be repeated")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="check only this one; may be repeated")
    parser.add_argument("--case", default="", metavar="TEXT", help="run only the checks with this in their name")
    parser.add_argument(
        "--device", type=usable_device, help="default: the accelerator, or the CPU for a backend that serves only that"
    )
    parser.add_argument(
        "--jobs", type=count_up_to(1024), help=f"processes; default: up to {_MAX_DEFAULT_JOBS} with a GPU, otherwise 1"
    )


def run(arguments: Namespace) -> int:
    if arguments.backend:
        backends = [available_backend(name) for name in dict.fromkeys(arguments.backend)]
        unavailable = {}
    else:
        unavailable = {each.name: why for each in registry.backends() if (why := registry.why_unavailable(each))}
        backends = [each for each in registry.backends() if each.name not in unavailable]
    dtypes = chosen_dtypes(arguments.dtype)
    devices = [arguments.device] if arguments.device else list(dict.fromkeys([default_device(), torch.device("cpu")]))

    planned = [task for backend in backends for task in plan.for_backend(backend, devices, dtypes)]
    if not arguments.backend:
        planned += plan.for_default_choice(devices[0], dtypes)
    planned = [task for task in planned if arguments.case in task.name]
    if not planned:
        raise UsageError(f"no check has {arguments.case!r} in its name; one of them is {CASES[0].name!r}")

    jobs = arguments.jobs or (min(_MAX_DEFAULT_JOBS, os.cpu_count() or 1) if devices[0].type == "cuda" else 1)
    outcomes = list(with_progress(tasks.run_all(planned, jobs), len(planned), "checking"))
    report.show(outcomes, unavailable)

    passed = {outcome.task.backend for outcome in outcomes if outcome.status == "passed"}
    nothing_shown = not passed or not passed.issuperset(arguments.backend or ())
    if nothing_shown:
        print("vitops check: a backend that was asked for passed no check", file=sys.stderr)
    return int(nothing_shown or any(outcome.status == "failed" for outcome in outcomes))
