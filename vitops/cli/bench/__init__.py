"""Time vitops beside every peer that is present, after checking each one's results."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vitops.cli.bench import attention, jobs, machine, peers, report, results, tower, workloads
from vitops.cli.options import DTYPES, GPU_BACKENDS, available_backend, count_up_to, ready_to_time, usable_device
from vitops.cli.output import plain_console
from vitops.cli.towers import FULL_DEPTH
from vitops.kernels.choice import registry


def add_arguments(parser: ArgumentParser) -> None:
    what = parser.add_argument_group(
        "what to time", "Each may be repeated. With none of them, a fixed plan runs; with any, every combination."
    )
    what.add_argument("--work", action="append", choices=jobs.WORKS, help="default: forward")
    what.add_argument(
        "--workload", action="append", choices=(*workloads.NAMES, workloads.TILES), help="default: all but tiles"
    )
    what.add_argument("--dtype", action="append", choices=DTYPES, help="default: bfloat16")
    what.add_argument("--head-size", action="append", type=count_up_to(1024), metavar="N", help="default: 80")
    parser.add_argument("--peer", action="append", choices=peers.PEERS, help="default: all that suit the device")
    parser.add_argument("--backend", action="append", metavar="NAME", help="time it too; default: the GPU backends")
    parser.add_argument("--device", type=usable_device, help="default: the GPU if there is one")
    parser.add_argument("--threads", type=count_up_to(1024), default=1, metavar="N", help="on a CPU; default: 1")
    parser.add_argument("--depth", type=count_up_to(1024), default=FULL_DEPTH, metavar="N", help="layers of the tower")
    parser.add_argument(
        "--patches", type=count_up_to(10**6), metavar="N", help="scale each workload's images to about N"
    )
    parser.add_argument(
        "--runs", type=count_up_to(10**6), default=50, metavar="N", help="timings to take the median of, at most"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--rankings", action="store_true", help="print the order of the backends on each shape")


def run(arguments: Namespace) -> int:
    device = ready_to_time(arguments.device, arguments.threads)
    planned = jobs.plan(device, arguments.work, arguments.workload, arguments.dtype, arguments.head_size)
    if arguments.json:
        results.check_writable(arguments.json)
    backends = [available_backend(name).name for name in arguments.backend or ()]
    if not backends and device.type == "cuda":
        backends = [name for name in GPU_BACKENDS if not registry.why_unavailable(registry.find(name))]
    if any(job.is_tower for job in planned):
        tower.require_transformers()

    console = plain_console()
    present, absent = peers.find(arguments.peer, device) if any(job.has_peers for job in planned) else ({}, {})
    saved = results.Run(machine.describe(device), [])
    report.show_machine(console, saved.machine, absent)
    for job in planned:
        if job.is_tower:
            result = tower.measure(
                job, device, present, arguments.depth, arguments.patches or job.patches, arguments.runs
            )
        else:
            result = attention.measure(job, device, present, backends, arguments.patches or job.patches, arguments.runs)
        report.show_result(console, saved.machine, result)
        saved.results.append(result)
        if arguments.json:  # after every job, so that a run that is cut short keeps what it has
            results.save(saved, arguments.json)
    if arguments.rankings:
        report.show_rankings(console, saved)
    ours = [entry for result in saved.results for entry in result.entries if entry.name.startswith(results.OURS)]
    return int(any(entry.status == "failed" for entry in ours))
