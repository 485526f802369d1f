"""The `cudnn` backend: the forward kernel that stock SDPA runs on recent GPUs, for a few long segments.

Each run of equal segments is a call of its own. A plan for a new shape takes 23 to 440 ms by public reports, so it
serves only where `vitops tune` or `use_backend` has chosen it.
"""

from typing import cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from vitops._internals import torch as internals
from vitops.kernels import devices, known_offsets
from vitops.kernels.adapt import adapters
from vitops.kernels.backend import Backend
from vitops.kernels.blocks import joined
from vitops.kernels.calls import AttentionCall, Call
from vitops.kernels.choice import registry
from vitops.kernels.known_offsets import Known

_MIN_LONGEST, _MAX_RUNS = 256, 8


def _offsets(call: AttentionCall) -> Known | None:
    found = known_offsets.bounds_or_on_host(call.cu_seqlens, call.device)
    return found if isinstance(found, Known) else None


def _runs(call: AttentionCall) -> list[tuple[int, int]]:
    return cast(Known, _offsets(call)).runs


def _batch(x: Tensor, start: int, count: int, length: int) -> Tensor:
    return x.narrow(0, start, count * length).view(count, length, *x.shape[1:]).transpose(1, 2)


def _declines(call: Call) -> str | None:
    if devices.cuda_generation(call.device) < 8:
        return f"needs an NVIDIA GPU of sm_80 or later, not {devices.architecture(call.device)}"
    assert isinstance(call, AttentionCall)
    if call.dtype not in (torch.float16, torch.bfloat16):
        return f"takes float16 and bfloat16, not {call.dtype}"
    if call.window != (-1, -1) or call.cu_seqlens_k is not call.cu_seqlens or call.q.shape != call.v.shape:
        return "takes self-attention with no mask, and q, k and v of one shape"
    offsets = _offsets(call)
    if offsets is None:
        return "needs offsets on the host, or a patched tower's"
    if offsets.values[-1] != call.q.shape[0] or not offsets.longest:
        return "takes offsets that cover every token"
    return registry.why_unavailable(_BACKEND) or _why_sdpa_would_not(call)


def _why_sdpa_would_not(call: AttentionCall) -> str | None:
    """PyTorch knows which chips, sizes and releases of cuDNN work, and the user may have turned it off."""
    for count, length in set(_runs(call)):
        # Not q itself: the kernel gets a copy of one that is laid out badly.
        shaped = call.q.new_empty(call.q.shape[2]).expand(count, call.q.shape[1], length, -1)
        try:
            choice = internals.sdpa_choice(shaped, shaped, shaped)
        except RuntimeError:
            return "sdpa_kernel leaves SDPA no kernel for this call"
        if choice != SDPBackend.CUDNN_ATTENTION.value:
            return f"SDPA does not choose cuDNN here, for {length} tokens of head size {call.q.shape[2]}"
    return None


def _defers(call: Call) -> str | None:
    assert isinstance(call, AttentionCall)
    runs = _runs(call)
    if len(runs) > _MAX_RUNS or max(length for _, length in runs) < _MIN_LONGEST:
        return f"serves up to {_MAX_RUNS} runs of equal segments, the longest of {_MIN_LONGEST} tokens or more"
    is_ranked = _BACKEND.name in registry.measured_ranking(call)
    return None if is_ranked else "builds a plan for each shape, so it serves only where `vitops tune` has measured it"


def _attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    outs, lses, start = [], [], 0
    for count, length in _runs(call):
        q, k, v = (_batch(x, start, count, length) for x in (call.q, call.k, call.v))
        out, lse, *_ = internals.cudnn_attention(q, k, v, None, True, scale=call.scale)
        outs.append(out)
        lses.append(lse.reshape(count, -1, length).transpose(0, 1).flatten(1))
        start += count * length
    lse = torch.cat(lses, dim=1) if len(lses) > 1 else lses[0].contiguous()
    return joined(outs).detach(), lse.contiguous().detach()  # Autograd would allow no write to a view.


def _unavailable() -> str | None:
    if not torch.cuda.is_available() or torch.version.hip or not torch.backends.cudnn.is_available():
        return "needs an NVIDIA GPU, and a PyTorch that was built with cuDNN"
    return internals.cudnn_attention.why_missing() or internals.sdpa_choice.why_missing()


_BACKEND = Backend(
    "cudnn",
    35,
    attention=adapters.positive_scale(adapters.aligned_inputs(_attention)),
    unavailable=_unavailable,
    declines=_declines,
    defers=_defers,
    describe=lambda: f"cuDNN {torch.backends.cudnn.version()}, through PyTorch; forward only",
)
registry.add(_BACKEND)
