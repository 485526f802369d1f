"""Which backend is fastest where, as `vitops tune` measured it. Where nothing was measured, priority decides."""

import warnings
from collections.abc import Iterable
from functools import cache

import torch

from vitops.kernels import devices
from vitops.kernels.calls import AttentionCall, Call, RotaryAttentionCall, features_of
from vitops.kernels.choice import tuning
from vitops.kernels.choice.tuning_format import Shape, spelled_as
from vitops.kernels.known_offsets import bounds, known

# Segments that are shorter than this on average are bound by memory traffic, and longer ones by arithmetic.
_LONG = 256


def shape_of(architecture: str, kernel: str, dtype: str, head_size: int, tokens: int, segments: int) -> Shape:
    return Shape(architecture, kernel, dtype, head_size, "short" if tokens < _LONG * segments else "long")


def ranking(call: Call, registered: Iterable[str]) -> tuple[str, ...]:
    """The backends that were measured on calls like `call`, fastest first, under their `registered` names."""
    rankings = tuning.current(call.device).rankings
    # Only self-attention with no mask and no change to its scores is measured.
    if not rankings or not isinstance(call, AttentionCall) or call.window != (-1, -1) or features_of(call):
        return ()
    # A ranking depends on the whole pack, so one segment could change the bits of another.
    if call.cu_seqlens_k is not call.cu_seqlens or torch.are_deterministic_algorithms_enabled():
        return ()
    is_readable = call.cu_seqlens.is_cpu or known(call.cu_seqlens) is not None
    segments = sum(map(bool, call.lengths)) if is_readable else len(call.cu_seqlens) - 1
    tokens, _, head_size = call.q.shape
    if not known(call.cu_seqlens) and (found := bounds(call.cu_seqlens)):  # A bucket's blank segments do not count.
        tokens, segments = found.longest, 1
    kernel = "rotary_attention" if isinstance(call, RotaryAttentionCall) else call.kernel
    dtype = str(call.dtype).removeprefix("torch.")
    names = rankings.get(shape_of(devices.architecture(call.device), kernel, dtype, head_size, tokens, segments), ())
    names = as_registered(names, tuple(registered), call.device)
    # `sdpa` was timed on offsets that it had no need to wait for.
    return names if is_readable else tuple(name for name in names if name != "sdpa")


def as_registered(names: Iterable[str], registered: tuple[str, ...], device: torch.device) -> tuple[str, ...]:
    """A name that no backend has gets a warning and no more, since it may be a plugin's that is not installed now."""
    return tuple(_registered_name(name, registered, device) for name in names)


@cache
def _registered_name(name: str, registered: tuple[str, ...], device: torch.device) -> str:
    if (found := spelled_as(name, registered)) is None:
        warnings.warn(
            f"vitops: passing over {name!r} in the 'backends' of {tuning.path(device)}: it is misspelt, or its plugin "
            f"is not installed. The backends are {', '.join(registered)}.",
            stacklevel=1,
        )
    return found or name
