"""The `sdpa` backend: PyTorch's scaled dot-product attention, on any device, once for each run of equal segments.

Public SDPA returns no lse, so we call the kernel underneath it, and its backward. Where PyTorch has no such kernel, lse
and the backward come from the reference's formulas.
"""

from collections.abc import Sequence
from functools import partial
from math import inf, isfinite
from typing import Any

import torch
from einops import reduce, repeat
from torch import Tensor

from vitops._internals.torch import SDPA
from vitops.kernels import devices, reference
from vitops.kernels.adapt import adapters
from vitops.kernels.backend import Backend
from vitops.kernels.blocks import Block, are_tiled, blocks, joined
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, blank_results, with_known_offsets
from vitops.kernels.choice import registry
from vitops.kernels.sdpa_kernels import Fused, fused_kernel
from vitops.meta.checks import compute_dtype

# Over fewer keys the CPU backward's float32 error does not average out: a change in q's last bit can double it.
_FEW_KEYS = 128
# Public SDPA may store its scores, so one call gets no more than this many.
_MAX_STORED_SCORES = 1 << 30


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    call, fused = with_known_offsets(call), fused_kernel(call.device, call.dtype)
    # Where an NVIDIA GPU has no fused kernel, SDPA would only do the reference's work a second time.
    if (fused is None and devices.cuda_generation(call.device)) or _would_hide_a_nan(call):
        return reference.attention(call)
    out, lse = _adapted(_forward, fused)(call)
    return out, lse


def attention_backward(call: AttentionBackwardCall) -> tuple[Tensor, ...]:
    call, fused = with_known_offsets(call), fused_kernel(call.device, call.dtype)
    has_few_keys = call.q.is_cpu and call.dtype == torch.float32 and max(call.lengths_k) < _FEW_KEYS
    if fused is None or call.grad_lse is not None or has_few_keys:
        return reference.attention_backward(call)
    return tuple(_adapted(_backward, fused)(call))


def _adapted(run: Any, fused: Fused | None) -> adapters.Kernel:
    kernel = partial(run, fused)
    return adapters.positive_scale(fused.adapt(kernel) if fused else adapters.padded_heads(kernel, lambda size: size))


def _would_hide_a_nan(call: AttentionCall) -> bool:
    """The CPU kernel gives zeros, not NaN, for a row whose scores are NaN or infinite."""
    if not call.q.is_cpu:
        return False
    used = call.q[: sum(call.lengths)], call.k[: sum(call.lengths_k)]
    return not all(isfinite(x.amax().item()) and isfinite(x.amin().item()) for x in used if x.numel())


def _operands(block: Block, call: AttentionCall) -> list[Tensor]:
    """The block's q, k and v, each `[segments, q's heads, rows, D]`."""
    k, v = block.keys.of(call.k), block.keys.of(call.v)
    if (group := call.q.shape[1] // call.k.shape[1]) > 1:
        k, v = (repeat(x, "n hk row d -> n (hk group) row d", group=group) for x in (k, v))
    return [block.queries.of(call.q), k, v]


def _public_sdpa(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float) -> tuple[Tensor]:
    # On ROCm strided inputs have given garbage. Other devices need aligned rows.
    q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    return (SDPA(q, k, v, visible, scale=scale),)


def _forward(fused: Fused | None, call: AttentionCall) -> tuple[Tensor, Tensor]:
    kernel: Any = fused.forward if fused else _public_sdpa
    results = (
        (block, kernel(*_operands(block, call), block.visible, call.scale))
        for block in blocks(call, inf if fused else _MAX_STORED_SCORES)
    )
    if are_tiled(call):
        out, *lse = map(joined, zip(*(parts for _, parts in results), strict=True))
    else:
        out, by_head = blank_results(call)
        lse = [by_head.T]
        for block, parts in results:
            for total, part in zip((out, *lse), parts, strict=False):
                block.queries.of(total).copy_(part)
    return out, lse[0].T.contiguous() if fused else reference.log_sum_exp(call)


def _backward(fused: Fused, call: AttentionBackwardCall) -> Sequence[Tensor]:
    def gradients(block: Block) -> Sequence[Tensor]:
        rows = (block.queries.of(x) for x in (call.out, call.lse.T, call.grad_out))
        return fused.backward(*_operands(block, call), *rows, block.visible, call.scale)

    if are_tiled(call) and call.k.shape[1] == call.q.shape[1]:
        return tuple(map(joined, zip(*map(gradients, blocks(call, inf)), strict=True)))
    grad_q = call.q.new_zeros(call.q.shape)
    # Several blocks or heads add to a key's gradient, so it is rounded only at the end.
    grad_k, grad_v = (x.new_zeros(x.shape, dtype=compute_dtype(call.dtype)) for x in (call.k, call.v))
    for block in blocks(call, inf):
        block_q, block_k, block_v = gradients(block)
        block.queries.of(grad_q).copy_(block_q)
        for total, part in ((grad_k, block_k), (grad_v, block_v)):
            by_key_head = reduce(part.to(total.dtype), "n (hk group) key d -> n hk key d", "sum", hk=total.shape[1])
            block.keys.of(total).add_(by_key_head)
    return grad_q, grad_k.to(call.dtype), grad_v.to(call.dtype)


registry.add(
    Backend(
        "sdpa",
        10,
        attention=attention,
        checks_offsets=True,
        attention_backward=attention_backward,
        is_fused_on=lambda device, dtype: fused_kernel(device, dtype) is not None,
    )
)
