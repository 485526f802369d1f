"""Which flash kernels can be trusted with a soft cap or ALiBi's slopes. To have the parameter is not enough.

Each reason reads on from "version N".
"""

import importlib
from collections.abc import Collection
from contextlib import suppress
from types import ModuleType

import torch

from vitops.kernels import devices
from vitops.kernels.adapt.adapters import sign_and_size
from vitops.kernels.calls import AttentionCall

Lacks = dict[str, str]  # This maps each feature that a kernel cannot serve to the reason.

FEATURES = ("softcap", "alibi_slopes")
# The kernels divide the scale by the cap, and the slopes by either, in float32.
_SMALLEST, _LARGEST = 1e-12, 1e12


def lacks_of(number: int, module: ModuleType, parameters: Collection[str], *, is_backward: bool = False) -> Lacks:
    """For a function of `module` that has these parameters."""
    lacks = {name: f"takes no {name}" for name in FEATURES if name not in parameters}
    if number != 2:  # vLLM's function has the parameter for every version, and asserts that it is None.
        lacks["alibi_slopes"] = "takes no alibi_slopes"
    if "softcap" not in lacks and (reason := _why_no_cap(number, module, is_backward)):
        lacks["softcap"] = reason
    return lacks


def _why_no_cap(number: int, module: ModuleType, is_backward: bool) -> str | None:
    if number == 3 and "vllm" in module.__name__:  # vllm#25502
        return "is vLLM's, some builds of which have no soft cap"
    if number == 3:
        config = getattr(_sibling(module, "flash_attn_config"), "CONFIG", {})
        if config.get("build_flags", {}).get("FLASHATTENTION_DISABLE_SOFTCAP"):
            return "was built without a soft cap"
    if number == 4 and is_backward:  # Nothing tells those releases from the later ones (flash-attention#2544).
        return "gives wrong gradients under a soft cap in some releases"
    # The change that corrected the formula also added this function (flash-attention#2402).
    if number == 4 and not hasattr(_cute_utils(module), "create_softcap_scoremod_bwd"):
        return "is a release whose soft cap has a wrong formula"
    return None


def _cute_utils(module: ModuleType) -> ModuleType | None:
    return getattr(module, "utils", None) or _sibling(module, "cute.utils")


def _sibling(module: ModuleType, name: str) -> ModuleType | None:
    """The module `name` in the package of `module`, or else at the top level."""
    package = module.__name__.rpartition(".")[0]
    for whole_name in (f"{package}.{name}", name) if package else (name,):
        with suppress(Exception):  # A broken optional package can raise anything on import.
            return importlib.import_module(whole_name)
    return None


def why_unsuited(number: int, call: AttentionCall) -> str | None:
    """Why a version that has the features of `call` would still get it wrong."""
    if call.softcap is None and call.alibi_slopes is None:
        return None
    if devices.is_rocm(call.device):  # Its kernels there take `softcap`, and never read it.
        return "is given no soft cap or ALiBi on ROCm, where it ignores a cap"
    if not all(_SMALLEST <= each <= _LARGEST for each in (sign_and_size(call.scale)[1], call.softcap or 1)):
        return f"takes a soft cap or ALiBi only where the scale and the cap are from {_SMALLEST:g} to {_LARGEST:g}"
    # It scales the scores' gradients by scale / softcap before it rounds them, so on long segments they are subnormal.
    if number == 2 and call.softcap and call.dtype == torch.float16 and call.kernel == "attention_backward":
        return "underflows in float16 in the backward pass of a soft cap"
    return None


def window_for(call: AttentionCall, longest: int) -> tuple[int, int]:
    """The call's window, in a form under which version 2 measures ALiBi's distances as we do.

    Where it finds a call causal, it adds slope * key index in their place, and so gives another lse. A left side that
    just reaches every key hides none, and keeps it from finding that.
    """
    left, right = call.window
    is_found_causal = right == 0 and not 0 <= left < longest
    return (longest - 1, 0) if call.alibi_slopes is not None and is_found_causal else call.window
