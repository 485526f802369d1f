"""The `flash_attn` backend: the best installed version of flash-attn for each call."""

from typing import Any, cast

from vitops.kernels import devices
from vitops.kernels.backend import Backend
from vitops.kernels.calls import AttentionCall, Call, features_of, widest_head
from vitops.kernels.choice import registry
from vitops.kernels.flash import contract, scores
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
    states = []
    for version in suited:
        kernels = load(version)
        state = kernels if isinstance(kernels, str) else _refusal(version, kernels, call)
        if state is None:
            return kernels
        states.append(f"version {version.number} {state}")
    return f"on {devices.architecture(call.device)}, {'; '.join(states)}"


def _refusal(version: Version, kernels: FlashKernels, call: AttentionCall) -> str | None:
    """Where the real kernel would raise, or be wrong."""
    if widest_head(call) > version.max_head_size:
        return f"takes head sizes up to {version.max_head_size}"
    is_backward = call.kernel == "attention_backward"
    if is_backward and kernels.backward is None:
        return f"from {kernels.source} has no backward"
    lacks = kernels.backward_lacks if is_backward else kernels.forward_lacks
    if reason := next(filter(None, map(lacks.get, features_of(call))), scores.why_unsuited(version.number, call)):
        return reason
    if is_backward and devices.must_be_deterministic():
        if version is VERSION_3 and widest_head(call) > 192:
            return "has no deterministic backward past head size 192"
        if version is VERSION_4 and devices.cuda_generation(call.device) == 12:
            return "has no deterministic backward on this GPU"
    return None


def _states() -> str:
    def state(kernels: FlashKernels | str) -> str:
        return kernels if isinstance(kernels, str) else f"is loaded{kernels.source and f' from {kernels.source}'}"

    return "; ".join(f"version {version.number} {state(load(version))}" for version in ALL)


def look_again() -> None:
    """For kernels that have been loaded since the last look."""
    load.cache_clear()
    registry.forget_choices(unavailable="flash_attn")


def _declines(call: Call) -> str | None:
    reason = contract.declines(call) or _kernels_for(cast(AttentionCall, call))
    return reason if isinstance(reason, str) else None


def _unavailable() -> str | None:
    return None if any(isinstance(load(version), FlashKernels) for version in ALL) else _states()


def _run(call: AttentionCall) -> Any:
    return contract.run(cast(FlashKernels, _kernels_for(call)), call)


registry.add(
    Backend(
        "flash_attn",
        40,
        attention=_run,
        attention_backward=_run,
        features=scores.FEATURES,
        unavailable=_unavailable,
        declines=_declines,
        yields_to=contract.yields_to_triton,
        is_fused_on=contract.is_fused_on,
        describe=_states,
    )
)
