"""Run opcheck on every op, forward, backward and grid, with this torch and this hardware."""

from argparse import ArgumentParser, Namespace

from vitops.cli.check import registration, report, tasks
from vitops.cli.options import DTYPES, chosen_dtypes, default_device, usable_device
from vitops.cli.output import with_progress
from vitops.testing._samples import op_names


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--op", action="append", choices=op_names(), metavar="NAME", help="only this; may be repeated")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="only this; may be repeated")
    parser.add_argument("--device", type=usable_device, help="default: the accelerator, or else the CPU")


def run(arguments: Namespace) -> int:
    names = list(dict.fromkeys(arguments.op or op_names()))
    planned = list(registration.plan(names, chosen_dtypes(arguments.dtype), arguments.device or default_device()))
    outcomes = list(with_progress(tasks.run_all(planned, jobs=1), len(planned), "checking"))
    report.show(outcomes, unavailable={})
    return int(any(outcome.status != "passed" for outcome in outcomes))
