"""The `triton` backend: our GPU kernels. Only this file is imported before a call needs them."""

import os
import sys
from importlib import import_module
from typing import Any

import torch
from torch.torch_version import TorchVersion

from vitops.kernels import registry
from vitops.kernels.backend import Backend
from vitops.kernels.calls import AttentionCall, Call, RotaryAttentionCall, RotaryCall

MAX_HEAD_SIZE = 256
# Kernels count rows and segments in 32 bits, and add up to three such counts. Addresses have 64.
MAX_COUNT = 2**29

# True inside `vitops.testing._triton_interpreter.repaired`.
interpreter_is_repaired = False
# Triton decides when a kernel is defined, so unsetting the variable afterwards changes nothing.
_imported_for_interpreter = False


def is_interpreted() -> bool:
    return _imported_for_interpreter or os.environ.get("TRITON_INTERPRET", "").lower() in (
        "1",
        "true",
        "on",
        "yes",
        "y",
    )


def _kernel(module: str) -> Any:
    name = f"{__name__}.{module}"
    return lambda call: (sys.modules.get(name) or import_module(name)).run(call)


def _unavailable() -> str | None:
    global _imported_for_interpreter
    if not is_interpreted() and not torch.cuda.is_available():
        return "needs a CUDA or ROCm GPU, or TRITON_INTERPRET=1"
    import triton

    if TorchVersion(triton.__version__) < "3.5":
        return f"needs triton 3.5 or later, found {triton.__version__}"
    if not is_interpreted():
        # Triton builds its driver module here, which raises with no C compiler or no Python.h.
        triton.runtime.driver.active.get_current_target()
    for module in ("attention", "attention_backward", "rotary"):
        import_module(f"{__name__}.{module}")
    _imported_for_interpreter = is_interpreted()
    return None


def _declines(call: Call) -> str | None:
    if not is_interpreted():
        return _device_limit(call) or _shape_limit(call)
    if call.device.type not in ("cpu", "cuda"):
        return f"the interpreter takes CPU and GPU tensors, got {call.device.type}"
    return _shape_limit(call) or (None if interpreter_is_repaired else _interpreter_fault(call))


def _device_limit(call: Call) -> str | None:
    if call.device.type != "cuda":
        return f"needs tensors on a CUDA or ROCm GPU, got {call.device.type}"
    if torch.version.hip is None and (capability := torch.cuda.get_device_capability(call.device)) < (8, 0):
        return f"needs compute capability 8.0 or later, got {capability[0]}.{capability[1]}"
    return None


def _shape_limit(call: Call) -> str | None:
    if isinstance(call, RotaryCall):
        size, count = call.xs[0].shape[-1], sum(x.shape[:-1].numel() for x in call.xs)
    elif call.dtype == torch.float64:
        return "has no float64 attention"
    else:
        size = max(call.q.shape[2], call.v.shape[2])
        count = max(max(call.q.shape[0], call.k.shape[0]) * call.q.shape[1], call.cu_seqlens.shape[0])
    if size > MAX_HEAD_SIZE:
        return f"takes head sizes up to {MAX_HEAD_SIZE}, got {size}"
    if count > MAX_COUNT:
        return f"takes up to {MAX_COUNT} segments, and as many tokens times heads, got {count}"
    return None


def _interpreter_fault(call: Call) -> str | None:
    has_tables = isinstance(call, RotaryCall | RotaryAttentionCall)
    if call.dtype == torch.bfloat16 or (has_tables and call.cos.dtype == torch.bfloat16):  # type: ignore[union-attr]
        return "Triton's interpreter computes bfloat16 wrongly"
    if isinstance(call, AttentionCall) and registry.why_unavailable(_BACKEND) is None:
        triton, numpy = (TorchVersion(import_module(name).__version__) for name in ("triton", "numpy"))
        if triton < "3.7" and numpy >= "2.4":
            return f"the interpreter of triton {triton} cannot run a loop with numpy {numpy}"
    return None


def _defers(call: Call) -> str | None:
    return "Triton's interpreter is for tests" if is_interpreted() else None


def _describe() -> str:
    return f"triton {import_module('triton').__version__}{', interpreted' if is_interpreted() else ''}"


_BACKEND = Backend(
    "triton",
    20,
    attention=_kernel("attention"),
    rotary_attention=_kernel("attention"),
    attention_backward=_kernel("attention_backward"),
    rotary=_kernel("rotary"),
    unavailable=_unavailable,
    declines=_declines,
    defers=_defers,
    describe=_describe,
)
registry.add(_BACKEND)
