"""The `triton` backend: our GPU kernels. They, and Triton, are imported only when a call needs them."""

import sys
from importlib import import_module
from typing import Any

import torch
from torch.torch_version import TorchVersion

from vitops.kernels import devices
from vitops.kernels.backend import Backend
from vitops.kernels.calls import FEATURES, Call, RotaryCall, widest_head
from vitops.kernels.choice import registry
from vitops.kernels.triton import interpreter, proof

MAX_HEAD_SIZE = 256
# Kernels count rows and segments in 32 bits, and add up to three such counts. Addresses have 64.
MAX_COUNT = 2**29
# A step of a kernel passes up to 64 rows of a grid, which is one more such count.
MAX_COLUMNS = MAX_COUNT // 64


def _kernel(module: str) -> Any:
    name = f"{__name__}.{module}"
    return lambda call: (sys.modules.get(name) or import_module(name)).run(call)


def _unavailable() -> str | None:
    if not interpreter.is_interpreted() and not torch.cuda.is_available():
        return "needs a CUDA or ROCm GPU, or TRITON_INTERPRET=1"
    import triton

    if TorchVersion(triton.__version__) < "3.5":
        return f"needs triton 3.5 or later, found {triton.__version__}"
    if not interpreter.is_interpreted():
        # Triton builds its driver module here, which raises with no C compiler or no Python.h.
        triton.runtime.driver.active.get_current_target()
    for module in ("attention", "attention_backward", "rotary"):
        import_module(f"{__name__}.{module}")
    interpreter.holds_the_kernels = interpreter.is_interpreted()
    return None


def _declines(call: Call) -> str | None:
    if not interpreter.is_interpreted():
        reason = devices.why_not_a_recent_gpu(call.device) or _shape_limit(call)
        return reason or registry.why_unavailable(_BACKEND) or _why_unproved(call)
    if call.device.type not in ("cpu", "cuda"):
        return f"the interpreter takes CPU and GPU tensors, got {call.device.type}"
    return _shape_limit(call) or registry.why_unavailable(_BACKEND) or interpreter.fault(call)


def _why_unproved(call: Call) -> str | None:
    had_failed = call.device in proof.failures
    reason = proof.why_failed(call, getattr(_BACKEND, call.kernel))
    if reason and not had_failed:
        registry.forget_choices()
    return reason


def _shape_limit(call: Call) -> str | None:
    if isinstance(call, RotaryCall):
        count = sum(x.shape[:-1].numel() for x in call.xs)
    elif call.dtype == torch.float64:
        return "has no float64 attention"
    elif call.column_bias is not None and call.column_bias.shape[2] > MAX_COLUMNS:
        return f"takes grids of up to {MAX_COLUMNS} columns, got {call.column_bias.shape[2]}"
    else:
        count = max(max(call.q.shape[0], call.k.shape[0]) * call.q.shape[1], call.cu_seqlens.shape[0])
    if (size := widest_head(call)) > MAX_HEAD_SIZE:
        return f"takes head sizes up to {MAX_HEAD_SIZE}, got {size}"
    if count > MAX_COUNT:
        return f"takes up to {MAX_COUNT} segments, and as many tokens times heads, got {count}"
    return None


def _defers(call: Call) -> str | None:
    return "Triton's interpreter is for tests" if interpreter.is_interpreted() else None


def _describe() -> str:
    return f"triton {import_module('triton').__version__}{', interpreted' if interpreter.is_interpreted() else ''}"


_BACKEND = Backend(
    "triton",
    20,
    attention=_kernel("attention"),
    rotary_attention=_kernel("attention"),
    attention_backward=_kernel("attention_backward"),
    rotary=_kernel("rotary"),
    features=FEATURES,
    takes_unbatched=True,
    unavailable=_unavailable,
    declines=_declines,
    defers=_defers,
    is_fused_on=lambda device, dtype: not devices.why_not_a_recent_gpu(device) and dtype != torch.float64,
    describe=_describe,
)
registry.add(_BACKEND)
