"""Show versions, the instruction set, and each backend with why it is or is not available."""

import argparse
import platform

import torch
from rich.table import Table

import vitops
from vitops.cli.options import default_device
from vitops.cli.output import plain_console
from vitops.cli.packages import OPTIONAL_PACKAGES, versions_of
from vitops.kernels.choice import registry, tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    console = plain_console()
    console.print(_system(), "", _backends(), sep="\n")
    return 0


def _system() -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_row("vitops", vitops.__version__)
    table.add_row("Python", platform.python_version())
    table.add_row("torch", torch.__version__)
    installed = versions_of("einops", *OPTIONAL_PACKAGES)
    for package, version in installed.items():
        table.add_row(package, version)
    if missing := [package for package in OPTIONAL_PACKAGES if package not in installed]:
        table.add_row("not installed", ", ".join(missing))
    capability = torch.backends.cpu.get_cpu_capability()
    table.add_row("CPU", f"{platform.machine()}, {torch.get_num_threads()} threads; torch uses {capability}")
    table.add_row("GPU", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "none")
    for device in dict.fromkeys([default_device(), torch.device("cpu")]):
        registry.check_tuned_names(device)
        found = tuning.current(device)
        is_tuned = found.rankings or found.tiles
        table.add_row(
            f"tuning, {device.type}", str(tuning.path(device)) if is_tuned else "none: `vitops tune` measures it"
        )
    return table


def _backends() -> Table:
    table = Table("backend", "available", "details", box=None, pad_edge=False)
    for backend in registry.backends():
        reason = registry.why_unavailable(backend)
        details = reason or (backend.describe() if backend.describe else "any device")
        table.add_row(backend.name, "no" if reason else "yes", details)
    return table
