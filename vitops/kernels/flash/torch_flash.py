"""The `torch_flash` backend: the varlen flash kernel that is built into PyTorch.

It has no soft cap. Its forward op has a parameter for ALiBi's slopes, but the kernels are built without them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vitops._internals import torch as internals
from vitops.kernels import devices
from vitops.kernels.backend import Backend
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, Call
from vitops.kernels.choice import registry
from vitops.kernels.flash import contract
from vitops.kernels.flash.segments import Segments


def _shared_arguments(call: AttentionCall, segments: Segments) -> dict[str, Any]:
    causal = call.window == (-1, 0)
    # Version 4, where it has been put behind these ops, refuses -1 for an open side.
    left, right = (None if side < 0 or causal else side for side in call.window)
    return {
        "query": call.q,
        "key": call.k,
        "value": call.v,
        "cum_seq_q": segments.offsets,
        "cum_seq_k": segments.k_offsets,
        "max_q": segments.longest,
        "max_k": segments.longest,
        "dropout_p": 0.0,
        "is_causal": causal,
        "scale": call.scale,
        "window_size_left": left,
        "window_size_right": right,
    }


def _forward(call: AttentionCall, segments: Segments) -> Sequence[Tensor]:
    out, lse, *_ = internals.flash_attention(**_shared_arguments(call, segments), return_debug_mask=False)
    return out, lse


def _backward(call: AttentionBackwardCall, segments: Segments) -> Sequence[Tensor]:
    # The kernel loads the dropout seed even with no dropout. It is made as int64: not every fill kernel takes uint64.
    seed = call.q.new_empty(2, dtype=torch.int64).view(torch.uint64)
    grads: Sequence[Tensor] = internals.flash_attention_backward(
        **_shared_arguments(call, segments),
        grad_out=call.grad_out,
        out=call.out,
        logsumexp=call.lse,
        rng_state=seed,
        unused=seed[0],
    )
    return grads


def _declines(call: Call) -> str | None:
    if devices.is_rocm(call.device):
        return "needs an NVIDIA GPU: on ROCm the layout of its lse differs between PyTorch releases"
    return contract.declines(call)


def _unavailable() -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    if not torch.backends.cuda.is_flash_attention_available():
        return "PyTorch was built without flash attention"
    return internals.flash_attention.why_missing() or internals.flash_attention_backward.why_missing()


def _run(call: AttentionCall) -> Any:
    # `activate_flash_attention_impl` puts version 3 or 4 behind these ops, with their faults.
    name = getattr(torch.nn.attention, "current_flash_attention_impl", lambda: None)()
    multiple = contract.HEAD_MULTIPLE if name in (None, "FA3") else contract.VERSION_4_BACKWARD_MULTIPLE
    return contract.run(contract.FlashKernels(_forward, _backward, name is not None, backward_multiple=multiple), call)


registry.add(
    Backend(
        "torch_flash",
        30,
        attention=_run,
        attention_backward=_run,
        unavailable=_unavailable,
        declines=_declines,
        yields_to=contract.yields_to_triton,
        is_fused_on=lambda device, dtype: not devices.is_rocm(device) and contract.is_fused_on(device, dtype),
        describe=lambda: f"the varlen flash kernel of PyTorch {torch.__version__}",
    )
)
