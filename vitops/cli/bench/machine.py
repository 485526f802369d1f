"""The machine's names, and its two ceilings as measured."""

import torch

import vitops
from vitops.cli.bench import meters
from vitops.cli.bench.results import Machine
from vitops.cli.packages import OPTIONAL_PACKAGES, versions_of
from vitops.kernels import devices
from vitops.kernels.choice import registry
from vitops.kernels.cpu import peak

_COPY_BYTES = 256 << 20
_MATRIX_SIDE = 8192
_TRIES = 5


def describe(device: torch.device) -> Machine:
    software = {"vitops": vitops.__version__, "torch": str(torch.__version__)}
    software |= versions_of(*OPTIONAL_PACKAGES, "openvino", "onnxruntime", "zentorch", "torchao")
    if device.type == "cpu":
        backend = registry.find("cpu")
        software["torch's kernels"] = torch.backends.cpu.get_cpu_capability()
        software["cpu backend"] = registry.why_unavailable(backend) or (backend.describe() if backend.describe else "")
    return Machine(
        devices.name(device), devices.architecture(device), torch.get_num_threads(), software, _copy_rate(device)
    )


def _copy_rate(device: torch.device) -> float:
    source = torch.rand(_COPY_BYTES // 4, device=device)
    target = source.clone()
    clock = meters.gpu_seconds if device.type == "cuda" else meters.wall_seconds
    return 2 * _COPY_BYTES / min(clock(lambda: target.copy_(source), device) for _ in range(_TRIES))


def peak_flops(dtype: torch.dtype, device: torch.device) -> float | None:
    """On a CPU, multiply-adds in registers, times the threads. On a GPU, a large matrix product."""
    if device.type == "cuda":
        x = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, dtype=dtype, device=device)
        return 2 * _MATRIX_SIDE**3 / min(meters.gpu_seconds(lambda: x @ x.T, device) for _ in range(_TRIES))
    if registry.why_unavailable(registry.find("cpu")):
        return None
    return peak.peak_flops(dtype) * torch.get_num_threads()
