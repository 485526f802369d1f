"""The `ascend` backend for vitops, on torch_npu's fused attention and rotary. It has not run on an NPU."""

from collections.abc import Iterator
from typing import Any

import torch
import torch_npu
from torch import Tensor

import vitops

# torch_npu's documented limits.
_MAX_SEGMENTS = 1000  # its docs give both 1,000 and 2,000
_MAX_TOKENS = 1_000_000
_MAX_HEADS = 256
_MAX_ROTARY_SIZE = 894


def attention(call: Any) -> tuple[Tensor, Tensor]:
    outs, lses = zip(*_attend_in_batches(call), strict=True)
    return (outs[0], lses[0].T) if len(outs) == 1 else (torch.cat(outs), torch.cat(lses).T)


def _attend_in_batches(call: Any) -> Iterator[tuple[Tensor, Tensor]]:
    for first in range(0, len(call.cu_seqlens) - 1, _MAX_SEGMENTS):
        rows, keys = (x[first : first + _MAX_SEGMENTS + 1].tolist() for x in (call.cu_seqlens, call.cu_seqlens_k))
        out, row_max, row_sum, *_ = torch_npu.npu_fusion_attention(
            call.q[rows[0] : rows[-1]],
            call.k[keys[0] : keys[-1]],
            call.v[keys[0] : keys[-1]],
            head_num=call.q.shape[1],
            input_layout="TND",
            scale=call.scale,
            actual_seq_qlen=[end - rows[0] for end in rows[1:]],  # running totals, with no leading 0
            actual_seq_kvlen=[end - keys[0] for end in keys[1:]],
            softmax_layout="TND",
        )
        yield out, row_max[..., 0] + row_sum[..., 0].log()  # each statistic comes as [T, H, 8]


def rotary(call: Any) -> tuple[Tensor, ...]:
    # In float32, so that the result is rounded once. One batch row, as interleaved tables may have no more.
    cos, sin = (table.float().flatten(0, 1)[None, :, None] for table in (call.cos, call.sin))
    mode = "interleave" if call.interleaved else "half"
    return tuple(
        torch_npu.npu_rotary_mul(x.float().flatten(0, 1)[None], cos, sin, mode).view(x.shape).to(x.dtype)
        for x in call.xs
    )


def declines(call: Any) -> str | None:
    if call.device.type != "npu":
        return f"takes NPU tensors, not {call.device.type}"
    if call.dtype == torch.float64:
        return "takes no float64"
    if call.kernel == "rotary":
        too_large = max(x.shape[2] for x in call.xs) > _MAX_HEADS or 2 * call.cos.shape[-1] > _MAX_ROTARY_SIZE
        return f"rotates up to {_MAX_HEADS} heads of {_MAX_ROTARY_SIZE}" if too_large else None
    if call.window != (-1, -1):
        return "takes no causal or window mask"
    if call.scale <= 0:
        return "takes a positive scale"
    if call.q.shape[1] > _MAX_HEADS or max(len(call.q), len(call.k)) > _MAX_TOKENS:
        return f"takes up to {_MAX_HEADS} heads and {_MAX_TOKENS:,} tokens"
    return None


def register() -> None:
    vitops.register_backend(
        "ascend",
        attention=attention,
        rotary=rotary,
        unavailable=lambda: None if torch_npu.npu.is_available() else "torch_npu sees no NPU",
        declines=declines,
        head_size=128,
        host_lengths=True,
        contiguous=True,
        full_width_tables=True,
    )
