"""What kind of chip a device is."""

import platform
import re
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# Of a GPU's launch grid, on its second and third sides. Other people's kernels put segments and heads there.
MAX_GRID_SIDE = 65_535


@cache
def architecture(device: torch.device) -> str:
    """Such as "sm_90" or "gfx942" for a GPU. For any other device, its type."""
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def name(device: torch.device) -> str:
    """The maker's name for the chip of a GPU or CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", info.read_text() if info.exists() else ""))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    # A virtual machine may give several generations one name.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def must_be_deterministic() -> bool:
    """As PyTorch's own flash kernel decides it."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def cuda_generation(device: torch.device) -> int:
    """The major compute capability of an NVIDIA GPU, such as 9 for sm_90. For any other device, 0."""
    name = architecture(device)
    return int(name.removeprefix("sm_")) // 10 if name.startswith("sm_") else 0


def is_rocm(device: torch.device) -> bool:
    return architecture(device).startswith("gfx")


def is_cuda(device: torch.device) -> bool:
    """ROCm counts too."""
    return architecture(device).startswith(("sm_", "gfx"))


def send(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`. The host may free or change `x` at once, unless it is pinned.

    CUDA stages pageable memory before it returns, so it has no need to wait. Metal reads the host's own pages later.
    """
    return x.to(device, non_blocking=is_cuda(device))


def why_not_a_recent_gpu(device: torch.device) -> str | None:
    if cuda_generation(device) >= 8 or is_rocm(device):
        return None
    return f"needs a GPU of sm_80 or later, or ROCm, not {architecture(device)}"
