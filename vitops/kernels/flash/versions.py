"""The three versions of flash-attn: where each lives, and how it is called.

The public functions cannot run a backward pass from an `out` and `lse` made elsewhere, so we call the private
ones. Their parameters move and change names between releases. So every argument goes by name, and a release
that lacks a name which matters is refused when it is loaded. One that lacks an option's name declines the calls
that use it.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vitops.kernels import devices
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall
from vitops.kernels.flash import scores
from vitops.kernels.flash.contract import HEAD_MULTIPLE, MAX_HEAD_SIZE, VERSION_4_BACKWARD_MULTIPLE, FlashKernels
from vitops.kernels.flash.segments import Segments
from vitops.meta.attention import attention_gradients


@dataclass(frozen=True)
class Version:
    number: int
    modules: tuple[str, ...]  # the first that exists holds the functions
    forward: str
    backward: str
    max_head_size: int = MAX_HEAD_SIZE
    open_side: int | None = -1  # of a window
    reads_past_segments: bool = True
    forward_needs: tuple[str, ...] = ()
    backward_multiple: int = HEAD_MULTIPLE


VERSION_2 = Version(
    2,
    ("flash_attn.flash_attn_interface",),
    "_flash_attn_varlen_forward",
    "_flash_attn_varlen_backward",
    reads_past_segments=False,
    forward_needs=("window_size_left",),  # new in 2.7, before which its second result was not lse
)
VERSION_3 = Version(
    3, ("flash_attn_3.flash_attn_interface", "flash_attn_interface"), "_flash_attn_forward", "_flash_attn_backward"
)
# Past a head size of 128, what it takes depends on the GPU and the mask.
VERSION_4 = Version(
    4,
    ("flash_attn.cute.interface",),
    "_flash_attn_fwd",
    "_flash_attn_bwd",
    max_head_size=128,
    open_side=None,
    forward_needs=("return_lse",),
    backward_multiple=VERSION_4_BACKWARD_MULTIPLE,
)

ALL = (VERSION_2, VERSION_3, VERSION_4)
# Marks the module that `vitops.compat.install` puts in the place of version 2.
STAND_IN = "_vitops_stand_in"

# The parameters that a function must have, each under one of its names.
_NEEDS = (
    *("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "softmax_scale", "causal or is_causal"),
    *("window_size or window_size_left", "window_size or window_size_right"),
)
_BACKWARD_NEEDS = ("dout", "out", "softmax_lse or lse", "dq", "dk", "dv", "deterministic")


@cache
def load(version: Version) -> FlashKernels | str:
    """The kernels of `version`, or why the package has none. A copy that is already in the process will do."""
    own = _tried(lambda: _from_module(version, first_installed(version.modules)))
    if isinstance(own, FlashKernels):
        return own
    copies = (_tried(partial(find, version)) for find in (_from_the_hub, _from_vllm))
    return next((each for each in copies if isinstance(each, FlashKernels)), own)


def _tried(find: Callable[[], FlashKernels | str]) -> FlashKernels | str:
    try:
        return find()
    except Exception as error:  # a broken optional package can raise anything on import
        return f"fails to load ({type(error).__name__}: {error})"


def _from_module(version: Version, module: Any, source: str = "") -> FlashKernels | str:
    if module is None or STAND_IN in vars(module):
        return "is not installed"
    if getattr(module, "USE_TRITON_ROCM", False):
        return "is the Triton build for ROCm, some releases of which ignore a window"
    forward = partial(_forward, version, _by_name(module, version.forward, _NEEDS + version.forward_needs))
    backward = partial(_backward, version, _by_name(module, version.backward, _NEEDS + _BACKWARD_NEEDS))
    lacks = (
        scores.lacks_of(version.number, module, _parameters(module, version.forward)),
        scores.lacks_of(version.number, module, _parameters(module, version.backward), is_backward=True),
    )
    return FlashKernels(forward, backward, version.reads_past_segments, source, version.backward_multiple, *lacks)


def _forward_alone(version: Version, module: Any, name: str, source: str, **fixed: Any) -> FlashKernels:
    function = partial(_by_name(module, name, (*_NEEDS, *fixed)), **fixed)
    lacks = scores.lacks_of(version.number, module, _parameters(module, name))
    return FlashKernels(partial(_forward, version, function), None, True, source, forward_lacks=lacks)


def _from_the_hub(version: Version) -> FlashKernels | str:
    """Hugging Face's `kernels` imports one under a name of its own making, such as `_flash_attn3_cuda_1a2b3c`."""
    pattern = re.compile(rf"_?flash_attn{version.number}_\w+\.(flash_attn_)?interface")
    module = next((module for name, module in list(sys.modules.items()) if pattern.fullmatch(name)), None)
    if module is None and version.number == 3:  # transformers picks vLLM's fork, whose forward alone is used
        pattern = re.compile(r"_?vllm_flash_attn3_\w+\.flash_attn_interface")
        fork = next((module for name, module in list(sys.modules.items()) if pattern.fullmatch(name)), None)
        return _forward_alone(version, fork, version.forward, "the hub") if fork else "is not loaded"
    return _from_module(version, module, "the hub")


def _from_vllm(version: Version) -> FlashKernels | str:
    """Only if vLLM is imported, which changes a process's settings. Its version 2 adds nothing to PyTorch's."""
    if "vllm" not in sys.modules or version.number == 2:
        return "is not loaded"
    module = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")
    if not module.is_fa_version_supported(version.number):
        return "does not suit this GPU"
    fixed = {"return_softmax_lse": True, "fa_version": version.number}
    return _forward_alone(replace(version, open_side=-1), module, "flash_attn_varlen_func", "vLLM", **fixed)


def first_installed(names: Sequence[str]) -> Any:
    for name in names:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # it is there, and lacks something else
                raise
    return None


def _parameters(module: Any, name: str) -> Mapping[str, inspect.Parameter]:
    function = getattr(module, name)
    # A custom op hides the signature of the function that it wraps.
    return inspect.signature(getattr(function, "_init_fn", function)).parameters


def _by_name(module: Any, name: str, needs: Sequence[str]) -> Callable[..., Any]:
    """The function `name`, made to ignore arguments that it lacks, and given None for the others that it requires."""
    function, parameters = getattr(module, name), _parameters(module, name)
    for need in needs:
        if parameters.keys().isdisjoint(need.split(" or ")):
            raise TypeError(f"{name} of this release has no parameter {need}")
    unused = dict.fromkeys(key for key, parameter in parameters.items() if parameter.default is parameter.empty)
    return lambda **offered: function(**unused | {key: offered[key] for key in offered if key in parameters})


def _shared_arguments(version: Version, call: AttentionCall, segments: Segments) -> dict[str, Any]:
    window, slopes = scores.window_for(call, segments.longest), call.alibi_slopes
    causal = window == (-1, 0)
    left, right = (version.open_side if side < 0 or causal else side for side in window)
    return {
        "q": call.q,
        "k": call.k,
        "v": call.v,
        "cu_seqlens_q": segments.offsets,
        "cu_seqlens_k": segments.k_offsets,
        "max_seqlen_q": segments.longest,
        "max_seqlen_k": segments.longest,
        "softmax_scale": call.scale,
        "causal": causal,
        "is_causal": causal,
        "window_size": (left, right),
        "window_size_left": left,
        "window_size_right": right,
        "dropout_p": 0.0,
        "softcap": call.softcap or 0.0,
        # `contiguous` would leave the stride of a lone head as it is, and the kernel demands that it be 1.
        "alibi_slopes": None if slopes is None else slopes.clone(memory_format=torch.contiguous_format),
    }


def _forward(
    version: Version, function: Callable[..., Any], call: AttentionCall, segments: Segments
) -> Sequence[Tensor]:
    out, lse, *_ = function(**_shared_arguments(version, call, segments), return_lse=True)
    return out, lse


def _backward(
    version: Version, function: Callable[..., Any], call: AttentionBackwardCall, segments: Segments
) -> Sequence[Tensor]:
    grad_q, grad_k, grad_v = attention_gradients(call.q, call.k, call.v)
    function(
        **_shared_arguments(version, call, segments),
        dout=call.grad_out,
        out=call.out,
        softmax_lse=call.lse,
        lse=call.lse,
        dq=grad_q,
        dk=grad_k,
        dv=grad_v,
        deterministic=devices.must_be_deterministic(),
    )
    return grad_q, grad_k, grad_v
