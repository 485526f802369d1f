"""The kernels underneath SDPA that return lse and have a backward. Their tensors are `[segments, H, rows, D]`."""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops._internals import torch as internals
from vitops.kernels import devices
from vitops.kernels.adapt import adapters

# The memory-efficient kernel loads 16 bytes of a row at a time, and lse in blocks of 32 rows.
_ALIGNMENT, _LSE_BLOCK = 8, 32


class Fused(NamedTuple):
    forward: Callable[..., Sequence[Tensor]]  # (q, k, v, visible, scale) -> (out, lse)
    backward: Callable[..., Sequence[Tensor]]  # (q, k, v, out, lse, grad_out, visible, scale) -> the three gradients
    adapt: Callable[[adapters.Kernel], adapters.Kernel]  # This meets their demands, once for a whole call.


def fused_kernel(device: torch.device, dtype: torch.dtype) -> Fused | None:
    """ROCm has the memory-efficient kernel too, but the form of its lse differs between PyTorch releases."""
    generation = devices.cuda_generation(device)
    if devices.architecture(device) == "cpu":
        fused, names = _CPU, (internals.cpu_attention, internals.cpu_attention_backward)
    elif generation >= (8 if dtype == torch.bfloat16 else 5) and dtype != torch.float64:
        fused, names = _EFFICIENT, (internals.efficient_attention, internals.efficient_attention_backward)
    else:
        return None
    return fused if all(name.or_else(None) for name in names) else None


def _bias(visible: Tensor | None, q: Tensor) -> Tensor | None:
    if visible is None:
        return None
    queries, keys = visible.shape
    bias = q.new_zeros(queries, keys + -keys % _ALIGNMENT)[:, :keys].masked_fill_(~visible, -inf)
    return bias.expand(*q.shape[:2], -1, -1)


def _for_the_cpu(x: Tensor) -> Tensor:
    # With no error, the CPU kernel misreads a last stride other than 1 (torch 2.9, 2.11), and misplaces its output
    # if another stride is 1 too.
    is_safe = x.stride(3) == 1 and x.stride(2) >= x.shape[3] and 1 not in x.stride()[:2]
    return x if is_safe else x.clone(memory_format=torch.contiguous_format)


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float) -> Sequence[Tensor]:
    results: Sequence[Tensor] = internals.cpu_attention(
        *map(_for_the_cpu, (q, k, v)), attn_mask=_bias(visible, q[:1, :1]), scale=scale
    )
    return results


def _cpu_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, visible: Tensor | None, scale: float
) -> Sequence[Tensor]:
    operands = map(_for_the_cpu, (grad_out, q, k, v, out))
    grads: Sequence[Tensor] = internals.cpu_attention_backward(
        *operands, lse, 0.0, False, attn_mask=_bias(visible, q[:1, :1]), scale=scale
    )
    return grads


def _efficient_forward(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float) -> Sequence[Tensor]:
    out, lse, *_ = internals.efficient_attention(q, k, v, _bias(visible, q), True, scale=scale)
    return out, lse[:, :, : q.shape[2]]


def _efficient_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, visible: Tensor | None, scale: float
) -> Sequence[Tensor]:
    # The kernel takes no stride for the rows of `out`, and expects infinity in the lse of rows that are not there.
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    lse = F.pad(lse, (0, -lse.shape[2] % _LSE_BLOCK), value=inf).contiguous()
    seed, wanted = torch.empty((), dtype=torch.int64, device="cpu"), [True, True, True, False]
    grads: Sequence[Tensor] = internals.efficient_attention_backward(
        grad_out, q, k, v, _bias(visible, q), out, lse, seed, seed, 0.0, wanted, scale=scale
    )
    return grads[:3]


_CPU = Fused(_cpu_forward, _cpu_backward, lambda kernel: adapters.padded_heads(kernel, lambda size: size))
_EFFICIENT = Fused(
    _efficient_forward,
    _efficient_backward,
    lambda kernel: adapters.padded_heads(adapters.aligned_inputs(kernel), lambda size: size + -size % _ALIGNMENT),
)
