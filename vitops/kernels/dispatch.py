"""Run a call on the backend that the registry picks, composing what that backend does not fuse."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.kernels import composed_bias
from vitops.kernels.backend import AttentionBackwardKernel, AttentionKernel, Backend
from vitops.kernels.calls import (
    AttentionBackwardCall,
    AttentionCall,
    RotaryAttentionCall,
    RotaryCall,
    blank_results,
    tables_of,
    with_one_batch,
)
from vitops.kernels.choice.registry import choose, must_compose
from vitops.kernels.known_offsets import bounds, known, needs_a_check
from vitops.kernels.reference import rotary_table_gradients
from vitops.meta.attention import assert_offsets
from vitops.meta.rotary import rotary_outputs, table_gradients


def _is_empty(call: AttentionCall) -> bool:
    return call.q.numel() == 0 or call.k.numel() == 0 or call.cu_seqlens.numel() == 1


def _backend_for(call: AttentionCall) -> Backend:
    backend = choose(call)
    if not backend.checks_offsets:
        if needs_a_check(call.cu_seqlens):
            assert_offsets("cu_seqlens", call.cu_seqlens, call.q.shape[0])
        if call.cu_seqlens_k is not call.cu_seqlens and needs_a_check(call.cu_seqlens_k):
            assert_offsets("cu_seqlens_k", call.cu_seqlens_k, call.k.shape[0])
    if call.row_bias is not None and not call.cu_seqlens.is_cpu and not known(call.cu_seqlens):
        fits = call.cu_seqlens.diff() <= prod(table.shape[2] for table in tables_of(call))
        assert_on_device(fits.all(), "vitops: a segment has more tokens than row_bias and column_bias cover")
    return backend


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    backend = _backend_for(call)
    if _is_empty(call):
        return blank_results(call)
    if isinstance(call, RotaryAttentionCall):
        if backend.rotary_attention is not None:
            return backend.rotary_attention(call)
        q, k = rotary((call.q, call.k), call.cos, call.sin, call.interleaved)
        options = call.cu_seqlens, call.cu_seqlens_k, call.max_seqlen, call.scale, call.window
        call = AttentionCall(q, k, call.v, *options, softcap=call.softcap, alibi_slopes=call.alibi_slopes)
    kernel = cast(AttentionKernel, backend.attention)
    return composed_bias.run(kernel, call) if must_compose(backend, call) else kernel(call)


def attention_backward(call: AttentionBackwardCall) -> tuple[Tensor, ...]:
    backend = _backend_for(call)
    if _is_empty(call):
        return blank_results(call)
    kernel = cast(AttentionBackwardKernel, backend.attention_backward)
    return composed_bias.run(kernel, call) if must_compose(backend, call) else kernel(call)


def rotary(
    xs: Sequence[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool = False
) -> tuple[Tensor, ...]:
    """Rotate each of `xs`, `[..., T, H, D]`."""
    call = RotaryCall(tuple(xs), cos, sin, interleaved, inverse)
    backend = choose(call)
    if cos.numel() == 0 or xs[0].numel() == 0:
        return tuple([out.copy_(x) for out, x in zip(rotary_outputs(xs), xs, strict=True)])
    kernel: Any = backend.rotary
    if backend.takes_unbatched and xs[0].dim() == 3:
        return kernel(call)
    return tuple([result.view(x.shape) for result, x in zip(kernel(with_one_batch(call)), xs, strict=True)])


def rotary_backward(
    grads: Sequence[Tensor], xs: Sequence[Tensor] | None, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, ...]:
    """The gradient of each input, then of the tables, which are empty without `xs`."""
    tables = table_gradients(cos, False) if xs is None else rotary_table_gradients(grads, xs, cos, interleaved)
    return *rotary(grads, cos, sin, interleaved, inverse=True), *tables


def rotary_attention_backward(
    call: AttentionBackwardCall, cos: Tensor, sin: Tensor, interleaved: bool, table_grads: bool
) -> tuple[Tensor, ...]:
    """The gradients of q, k, v and the tables. `call` holds q and k before they were rotated."""
    xs = call.q, call.k
    unused = None
    if not (found := bounds(call.cu_seqlens)) or found.end != len(call.q):
        # Rows past the last offset may hold NaN, in the tables too, and zero times NaN is not zero.
        unused = (torch.arange(len(call.q), device=call.device) >= call.cu_seqlens[-1]).unsqueeze(1)
        cos, sin = cos.masked_fill(unused, 0), sin.masked_fill(unused, 0)
    q, k = rotary(xs, cos, sin, interleaved)
    grad_q, grad_k, grad_v = attention_backward(replace(call, q=q, k=k))
    grad_q, grad_k, *tables = rotary_backward([grad_q, grad_k], xs if table_grads else None, cos, sin, interleaved)
    if table_grads and unused is not None:
        tables = [grad.masked_fill_(unused, 0) for grad in tables]
    return grad_q, grad_k, grad_v, *tables
