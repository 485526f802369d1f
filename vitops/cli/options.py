"""Types for command-line options that several commands share."""

from argparse import ArgumentTypeError
from collections.abc import Callable

import torch

from vitops.cli.errors import UsageError, first_line
from vitops.kernels.backend import Backend
from vitops.kernels.choice import registry

GPU_BACKENDS = ("flash_attn", "cudnn", "torch_flash", "triton")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def chosen_dtypes(names: list[str] | None) -> list[torch.dtype]:
    return [DTYPES[name] for name in dict.fromkeys(names or DTYPES)]


def count_up_to(limit: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or not 0 < int(text) <= limit:
            raise ArgumentTypeError(f"must be a whole number from 1 to {limit:,}, got {text!r}")
        return int(text)

    return count


def usable_device(text: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=text)
        probe.item()
    except Exception as error:  # each kind of missing device raises an error of its own
        raise ArgumentTypeError(f"cannot use {text!r}: {first_line(error)}") from error
    return probe.device


def default_device() -> torch.device:
    return usable_device(str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))


def ready_to_time(device: torch.device | None, threads: int | None) -> torch.device:
    device = device or default_device()
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"only a CPU or a CUDA or ROCm GPU can be timed, got {device}: pass --device cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif threads:
        torch.set_num_threads(threads)
    return device


def available_backend(name: str) -> Backend:
    try:
        backend = registry.find(name)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if reason := registry.why_unavailable(backend):
        raise UsageError(f"backend {name!r} is unavailable: {reason}")
    return backend
