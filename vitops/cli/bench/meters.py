"""Time and memory of a call, on a CPU or a GPU."""

import ctypes
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

import torch

from vitops._internals import torch as internals

_CACHE_BYTES = 256 << 20  # more than any GPU's last-level cache
_HEAD_START = 2_000_000  # clock cycles: about a millisecond


def wall_seconds(function: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The mean time of a call as its caller sees it, the launches included."""
    _wait_for(device)
    start = perf_counter()
    for _ in range(calls):
        function()
    _wait_for(device)
    return (perf_counter() - start) / calls


def gpu_seconds(function: Callable[[], object], device: torch.device) -> float:
    """The time that the GPU spends on a call, from a cold cache."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(_CACHE_BYTES, dtype=torch.uint8, device=device)
    # Inside a model the host runs ahead of the GPU. Keeping the GPU busy lets it do so here.
    internals.keep_gpu_busy(_HEAD_START)
    start.record()
    function()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def memory_growth(device: torch.device) -> Iterator[Callable[[], int | None]]:
    """Gives a function that says how far memory has risen at its peak since entry, or None if that is unknown."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        yield lambda: torch.cuda.max_memory_allocated(device) - allocated
    elif _reset_resident_peak():
        resident = _status_bytes("VmRSS")
        yield lambda: _status_bytes("VmHWM") - resident
    else:
        yield lambda: None


def _reset_resident_peak() -> bool:
    """Resident memory also counts what native code allocates. It takes Linux, glibc and a writable /proc."""
    if platform.libc_ver()[0] != "glibc":
        return False
    ctypes.CDLL(None).malloc_trim(0)  # or reusing freed memory would look free
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
