"""Adapters for what other people's kernels demand.

Each takes a kernel, forward or backward, that makes a demand, and returns one that does not. They compose:
`padded_heads(contiguous_inputs(kernel), lambda size: 128)`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall, RotaryCall, widest_head

# Takes a call, and returns what that call asks for.
Kernel = Callable[[Any], Any]

# A kernel holds the scale in float32, where a smaller one is 0, and 0 times a masked score of -inf is NaN.
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def with_operands(call: AttentionCall, change: Callable[[Tensor], Tensor]) -> AttentionCall:
    """A copy of `call` with `change` applied to each of its tensors of shape `[tokens, heads, head size]`."""
    names = ("q", "k", "v", "out", "grad_out") if isinstance(call, AttentionBackwardCall) else ("q", "k", "v")
    changes: dict[str, Any] = {name: change(getattr(call, name)) for name in names}
    return replace(call, **changes)


def padded_heads(kernel: Kernel, padded_size: Callable[[int], int]) -> Kernel:
    """Give `kernel` q, k and v of one head size, `padded_size(max(D, Dv))`. The scale stays as it was."""

    def adapted(call: AttentionCall) -> Any:
        head_size, v_size = call.q.shape[2], call.v.shape[2]
        size = padded_size(widest_head(call))
        if head_size == v_size == size:
            return kernel(call)
        results = kernel(with_operands(call, lambda x: x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2]))))
        if isinstance(call, AttentionBackwardCall):
            return *map(_leading_channels, results, (head_size, head_size, v_size)), *results[3:]
        return _leading_channels(results[0], v_size), results[1]

    return adapted


def _leading_channels(x: Tensor, count: int) -> Tensor:
    return x if x.shape[2] == count else _copy(x[..., :count])


def sign_and_size(scale: float) -> tuple[int, float]:
    """`scale` as a factor for q, which is exact in any dtype, and a scale that is positive in float32."""
    if abs(scale) < _SMALLEST_SCALE:
        return 0, 1.0
    return 1 if scale > 0 else -1, float(abs(scale))


def positive_scale(kernel: Kernel) -> Kernel:
    """Move the scale's sign into q, for a kernel that takes each row's maximum before it scales."""

    def adapted(call: AttentionCall) -> Any:
        sign, scale = sign_and_size(call.scale)
        if sign == 1:
            return kernel(call)
        results = kernel(replace(call, q=call.q * sign, scale=scale))
        return (results[0] * sign, *results[1:]) if isinstance(call, AttentionBackwardCall) else results

    return adapted


def contiguous_inputs(kernel: Kernel) -> Kernel:
    """Give `kernel` contiguous tensors that start on a 16-byte boundary."""

    def adapted(call: AttentionCall | RotaryCall) -> Any:
        if isinstance(call, RotaryCall | RotaryAttentionCall):
            call = replace(call, cos=_dense(call.cos), sin=_dense(call.sin))
        if isinstance(call, RotaryCall):
            return kernel(replace(call, xs=tuple(map(_dense, call.xs))))
        others = ("lse", "grad_lse", "alibi_slopes", "row_bias", "column_bias")
        changes: dict[str, Any] = {name: _dense(x) for name in others if (x := getattr(call, name, None)) is not None}
        return kernel(with_operands(replace(call, **changes), _dense))

    return adapted


def _dense(x: Tensor) -> Tensor:
    # `is_contiguous` ignores the stride of a dimension of size 1, and a kernel may not.
    dense = all(stride == x.shape[dim + 1 :].numel() for dim, stride in enumerate(x.stride()))
    return x if dense and x.data_ptr() % 16 == 0 else _copy(x)


def full_width_tables(kernel: Kernel) -> Kernel:
    """Give `kernel` tables with a column for each rotated channel, as in `x * cos + rotate(x) * sin`.

    A rotary kernel also gets only the channels that are rotated, and never has to turn the other way.
    """

    def adapted(call: RotaryCall | RotaryAttentionCall) -> Any:
        cos, sin = (x.repeat_interleave(2, -1) if call.interleaved else x.tile(2) for x in (call.cos, call.sin))
        if isinstance(call, RotaryAttentionCall):
            return kernel(replace(call, cos=cos, sin=sin))
        width = cos.shape[-1]
        rotated = tuple(x[..., :width] for x in call.xs)
        results = kernel(replace(call, xs=rotated, cos=cos, sin=-sin if call.inverse else sin, inverse=False))
        if width == call.xs[0].shape[-1]:
            return results
        return tuple(torch.cat([result, x[..., width:]], -1) for result, x in zip(results, call.xs, strict=True))

    return adapted


def aligned_inputs(kernel: Kernel) -> Kernel:
    """Give `kernel` heads that are dense and start on 16-byte boundaries. Views of a packed qkv pass uncopied.

    A head must be a multiple of 16 bytes long, which `padded_heads` can see to.
    """
    return lambda call: kernel(with_operands(call, lambda x: x if _is_aligned(x) else _copy(x)))


def _is_aligned(x: Tensor) -> bool:
    token_stride, head_stride, channel_stride = x.stride()
    starts = x.data_ptr() | token_stride * x.itemsize | head_stride * x.itemsize
    return channel_stride == 1 and token_stride > 0 and head_stride > 0 and starts % 16 == 0


def _copy(x: Tensor) -> Tensor:
    # Unlike `contiguous`, this also resets the storage offset, and the stride of a dimension of size 1.
    return x.clone(memory_format=torch.contiguous_format)
