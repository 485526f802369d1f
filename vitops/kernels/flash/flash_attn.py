"""The `flash_attn` backend: the best installed version of flash-attn for each call."""

from collections.abc import Sequence
from typing import Any, cast

from vitops.kernels import devices
from vitops.kernels.backend import Backend
from vitops.kernels.calls import AttentionCall, Call, widest_head
from vitops.kernels.choice import registry
from vitops.kernels.flash import contract
from vitops.kernels.flash.contract import FlashKernels
from vitops.kernels.flash.versions import ALL, VERSION_2, VERSION_3, VERSION_4, Version, load

# By the GPU's major compute capability, the version that was written for it first. Any other GPU gets version 2.
_VERSIONS_BY_GENERATION = {
    8: (VERSION_2, VERSION_3),
    9: (VERSION_3, VERSION_4, VERSION_2),
    10: (VERSION_4, VERSION_2),
    11: (VERSION_4, VERSION_2),
    12: (VERSION_2, VERSION_4),
}


def _kernels_for(call: AttentionCall) -> FlashKernels | str:
    """The kernels for `call`, or why there are none."""
    suited = _VERSIONS_BY_GENERATION.get(devices.cuda_generation(call.device), (VERSION_2,))
    suited = tuple(version for version in suited if widest_head(call) <= version.max_head_size)
    for version in suited:
        if isinstance(kernels := load(version), FlashKernels):
            return kernels
    return f"for head size {widest_head(call)} on {devices.architecture(call.device)}, {_states(suited)}"


def _states(versions: Sequence[Version]) -> str:
    states = [(version.number, load(version)) for version in versions]
    return "; ".join(f"version {number} {state if isinstance(state, str) else 'is loaded'}" for number, state in states)


def _declines(call: Call) -> str | None:
    reason = contract.declines(call) or _kernels_for(cast(AttentionCall, call))
    return reason if isinstance(reason, str) else None


def _unavailable() -> str | None:
    return None if any(isinstance(load(version), FlashKernels) for version in ALL) else _states(ALL)


def _run(call: AttentionCall) -> Any:
    return contract.run(cast(FlashKernels, _kernels_for(call)), call)


registry.add(
    Backend(
        "flash_attn",
        40,
        attention=_run,
        attention_backward=_run,
        unavailable=_unavailable,
        declines=_declines,
        defers=contract.defers,
        describe=lambda: _states(ALL),
    )
)
