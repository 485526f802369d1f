"""The `sdpa` backend: PyTorch's scaled dot-product attention, segment by segment, on any device.

Public SDPA returns no lse. On a CPU we call the kernel underneath it, which does, and its backward.
Elsewhere lse and the backward come from the reference's formulas.
"""

from math import inf, isfinite
from typing import Any

import torch
import torch.nn.functional as F
from einops import reduce, repeat
from torch import Tensor

from vitops._internals import torch as internals
from vitops._internals.private import Private
from vitops.kernels import reference
from vitops.kernels.adapt.adapters import sign_and_size
from vitops.kernels.backend import Backend
from vitops.kernels.blocks import Block, blocks
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, blank_results, widest_head
from vitops.kernels.choice import registry
from vitops.meta.checks import compute_dtype

# Over fewer keys the fused backward's float32 error does not average out: a change in q's last bit can double it.
_FEW_KEYS = 128


def _operand(x: Tensor, heads: int, width: int) -> Tensor:
    """`x`, `[n, heads or fewer, rows, width or less]`, as SDPA's kernels need it."""
    if x.shape[1] != heads:
        x = repeat(x, "n hk row d -> n (hk group) row d", group=heads // x.shape[1])
    if x.shape[3] != width:
        x = F.pad(x, (0, width - x.shape[3]))
    # With no error, the CPU kernel misreads a last stride other than 1 (torch 2.9, 2.11), and misplaces its output
    # if another stride is 1 too. On ROCm strided inputs have given garbage. Other devices need aligned rows.
    if x.is_cpu and x.stride(3) == 1 and x.stride(2) >= width and 1 not in x.stride()[:2]:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _operands(block: Block, call: AttentionCall, *more: Tensor) -> list[Tensor]:
    """The block's q, k and v, then its rows of `more`, all with q's heads and one head size."""
    views = [block.queries.of(call.q), block.keys.of(call.k), block.keys.of(call.v), *map(block.queries.of, more)]
    return [_operand(view, call.q.shape[1], widest_head(call)) for view in views]


def _bias(block: Block, call: AttentionCall) -> Tensor | None:
    if block.visible is None:
        return None
    return call.q.new_zeros(block.visible.shape).masked_fill_(~block.visible, -inf)


def _fused_cpu_kernel(call: AttentionCall, kernel: Private) -> Any:
    # That kernel takes the row maximum before it scales, so it needs a positive scale.
    return kernel.or_else(None) if call.q.is_cpu and sign_and_size(call.scale)[0] == 1 else None


def _would_be_hidden(x: Tensor) -> bool:
    """The CPU kernel gives zeros, not NaN, for a row whose scores are NaN or infinite."""
    return x.is_cpu and not (isfinite(x.amax().item()) and isfinite(x.amin().item()))


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    out, lse = blank_results(call)
    fused = _fused_cpu_kernel(call, internals.cpu_attention)
    for block in blocks(call, split_unmasked=not fused):
        q, k, v = _operands(block, call)
        if _would_be_hidden(q) or _would_be_hidden(k):
            return reference.attention(call)
        if fused:
            block_out, block_lse = fused(q, k, v, attn_mask=_bias(block, call), scale=call.scale)
            block.queries.of(lse.T).copy_(block_lse)
        else:
            sign, scale = sign_and_size(call.scale)
            block_out = F.scaled_dot_product_attention(q if sign == 1 else q * sign, k, v, block.visible, scale=scale)
        block.queries.of(out).copy_(block_out[..., : out.shape[2]])
    return out, lse if fused else reference.log_sum_exp(call)


def attention_backward(call: AttentionBackwardCall) -> tuple[Tensor, Tensor, Tensor]:
    fused = _fused_cpu_kernel(call, internals.cpu_attention_backward)
    if not fused or call.grad_lse is not None:
        return reference.attention_backward(call)
    if call.dtype == torch.float32 and max(call.lengths_k) < _FEW_KEYS:
        return reference.attention_backward(call)
    grad_q = call.q.new_zeros(call.q.shape)
    grad_k, grad_v = (x.new_zeros(x.shape, dtype=compute_dtype(call.dtype)) for x in (call.k, call.v))
    for block in blocks(call, split_unmasked=False):
        q, k, v, out, grad_out = _operands(block, call, call.out, call.grad_out)
        lse = block.queries.of(call.lse.T)
        block_q, block_k, block_v = fused(
            grad_out, q, k, v, out, lse, 0.0, False, attn_mask=_bias(block, call), scale=call.scale
        )
        block.queries.of(grad_q).copy_(block_q[..., : grad_q.shape[2]])
        for total, part in ((grad_k, block_k), (grad_v, block_v)):
            part = part[..., : total.shape[2]].to(total.dtype)
            block.keys.of(total).add_(reduce(part, "n (hk group) key d -> n hk key d", "sum", hk=total.shape[1]))
    return grad_q, grad_k.to(call.dtype), grad_v.to(call.dtype)


registry.add(Backend("sdpa", 10, attention=attention, attention_backward=attention_backward))
