"""What a backend is."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, Call, RotaryAttentionCall, RotaryCall

AttentionKernel = Callable[[AttentionCall], tuple[Tensor, Tensor]]
RotaryAttentionKernel = Callable[[RotaryAttentionCall], tuple[Tensor, Tensor]]
AttentionBackwardKernel = Callable[[AttentionBackwardCall], tuple[Tensor, ...]]
RotaryKernel = Callable[[RotaryCall], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Backend:
    """A set of kernels, and the checks that each return a reason or None."""

    name: str
    priority: int  # the highest that takes a call gets it
    attention: AttentionKernel | None = None
    # Without this, a RotaryAttentionCall that the backend takes runs as rotary and then its `attention`.
    rotary_attention: RotaryAttentionKernel | None = None
    attention_backward: AttentionBackwardKernel | None = None
    rotary: RotaryKernel | None = None
    # Those of `calls.FEATURES` that its attention kernels take. Without "grid_bias", that is composed for it.
    features: tuple[str, ...] = ()
    # Whether `rotary` also takes tensors with no batch dimension. To add one costs as much as a small call.
    takes_unbatched: bool = False
    # Whether it reads the offsets on the host, and so raises for bad ones. For the others, the device asserts.
    checks_offsets: bool = False
    # Why it cannot run in this process at all. Asked once, at first need: the place for a lazy import.
    unavailable: Callable[[], str | None] | None = None
    # Why it cannot run this call. Asked before `unavailable`, so that a CPU call imports no GPU package.
    declines: Callable[[Call], str | None] | None = None
    # Why it should not be the default for a call that it can run. `use_backend` overrides this.
    defers: Callable[[Call], str | None] | None = None
    # Another backend that should serve a call better, and why. That one gets it if it takes it, unless the two
    # have been measured on this machine.
    yields_to: Callable[[Call], tuple[str, str] | None] | None = None
    # Whether it has an attention kernel that stores no scores, for such a device and dtype.
    is_fused_on: Callable[[torch.device, torch.dtype], bool] = lambda device, dtype: False
    # The checks of a plugin may look at more than `calls.kind_of` does, so their answers cannot be kept.
    is_external: bool = False
    # One line for `vitops info`, such as a version or an instruction set. Asked only if available.
    describe: Callable[[], str] | None = None
