"""Show versions, the instruction set, and each backend with why it is or is not available."""

import argparse
import platform
from importlib import metadata

import torch
from rich.console import Console
from rich.table import Table

import vitops
from vitops.kernels import registry

_PACKAGES = ("einops", "transformers", "triton", "flash-attn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(_system(), "", _backends(), sep="\n")
    return 0


def _version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "not installed")


def _system() -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_row("vitops", vitops.__version__)
    table.add_row("Python", platform.python_version())
    table.add_row("torch", torch.__version__)
    for package in _PACKAGES:
        table.add_row(package, _version(package))
    capability = torch.backends.cpu.get_cpu_capability()
    table.add_row("CPU", f"{platform.machine()}, {torch.get_num_threads()} threads; torch uses {capability}")
    table.add_row("GPU", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "none")
    return table


def _backends() -> Table:
    table = Table("backend", "available", "details", box=None, pad_edge=False)
    for backend in registry.backends():
        reason = registry.why_unavailable(backend)
        details = reason or (backend.describe() if backend.describe else "any device")
        table.add_row(backend.name, "no" if reason else "yes", details)
    return table
