"""Run a call on the backend that the registry picks, composing what that backend does not fuse."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from vitops.kernels.backend import AttentionBackwardKernel, AttentionKernel, RotaryKernel
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall, RotaryCall
from vitops.kernels.registry import choose
from vitops.meta.rotary import rotary_outputs


def _is_empty(call: AttentionCall) -> bool:
    return call.q.numel() == 0 or call.k.numel() == 0 or call.cu_seqlens.numel() == 1


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    backend = choose(call)
    if _is_empty(call):
        return call.blank_results()
    if isinstance(call, RotaryAttentionCall):
        if backend.rotary_attention is not None:
            return backend.rotary_attention(call)
        q, k = rotary((call.q, call.k), call.cos, call.sin, call.interleaved)
        call = AttentionCall(q, k, call.v, call.cu_seqlens, call.cu_seqlens_k, call.max_seqlen, call.scale, call.window)
    return cast(AttentionKernel, backend.attention)(call)


def attention_backward(call: AttentionBackwardCall) -> tuple[Tensor, Tensor, Tensor]:
    backend = choose(call)
    if _is_empty(call):
        return call.blank_results()
    return cast(AttentionBackwardKernel, backend.attention_backward)(call)


def rotary(
    xs: Sequence[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool = False
) -> tuple[Tensor, ...]:
    """Rotate each of `xs`, `[..., T, H, D]`. Kernels see exactly one batch dimension."""
    batch = xs[0].shape[:-3]
    size = batch.numel()
    cos, sin = (table.expand(*batch, -1, -1).reshape(size, *table.shape[-2:]) for table in (cos, sin))
    call = RotaryCall(tuple([x.reshape(size, *x.shape[-3:]) for x in xs]), cos, sin, interleaved, inverse)
    backend = choose(call)
    if cos.numel() == 0:
        return tuple([out.copy_(x) for out, x in zip(rotary_outputs(xs), xs, strict=True)])
    results = cast(RotaryKernel, backend.rotary)(call)
    return tuple([result.view(x.shape) for result, x in zip(results, xs, strict=True)])
