"""Whether the kernels run under Triton's interpreter, and what that cannot run. It imports no Triton."""

import os
from importlib import import_module

import torch
from torch.torch_version import TorchVersion

from vitops.kernels.calls import AttentionCall, Call, RotaryAttentionCall, RotaryCall

# True inside `vitops.testing._triton_interpreter.repaired`.
is_repaired = False
# Triton decides when a kernel is defined, so changing the variable afterwards changes nothing.
holds_the_kernels: bool | None = None


def is_interpreted() -> bool:
    if holds_the_kernels is not None:
        return holds_the_kernels
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def fault(call: Call) -> str | None:
    """Needs a triton that imports."""
    if is_repaired:
        return None
    has_bfloat16_tables = isinstance(call, RotaryCall | RotaryAttentionCall) and call.cos.dtype == torch.bfloat16
    if call.dtype == torch.bfloat16 or has_bfloat16_tables:
        return "Triton's interpreter computes bfloat16 wrongly"
    triton, numpy = (TorchVersion(import_module(name).__version__) for name in ("triton", "numpy"))
    if isinstance(call, AttentionCall) and triton < "3.7" and numpy >= "2.4":
        return f"the interpreter of triton {triton} cannot run a loop with numpy {numpy}"
    return None
