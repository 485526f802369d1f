"""What kind of chip a device is."""

from functools import cache

import torch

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


def cuda_generation(device: torch.device) -> int:
    """The major compute capability of an NVIDIA GPU, such as 9 for sm_90. For any other device, 0."""
    name = architecture(device)
    return int(name.removeprefix("sm_")) // 10 if name.startswith("sm_") else 0


def is_rocm(device: torch.device) -> bool:
    return architecture(device).startswith("gfx")


def why_not_a_recent_gpu(device: torch.device) -> str | None:
    if cuda_generation(device) >= 8 or is_rocm(device):
        return None
    return f"needs a GPU of sm_80 or later, or ROCm, not {architecture(device)}"
