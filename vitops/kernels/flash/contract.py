"""Bring any flash kernel to the contract: what it can take, and what is done before and after it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from vitops.kernels import devices
from vitops.kernels.adapt import adapters
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, Call, RotaryAttentionCall, widest_head
from vitops.kernels.devices import MAX_GRID_SIDE
from vitops.kernels.flash.scores import Lacks
from vitops.kernels.flash.segments import FEW_SEGMENTS, Segments, has_usable_hint, known_offsets_of, segments_of
from vitops.kernels.known_offsets import Known

MAX_HEAD_SIZE = 256
HEAD_MULTIPLE = 8
# At other head sizes, releases of version 4 give wrong gradients with no error: dK and dV on sm_100
# (flash-attention#2698), and dQ on sm_90 (flash-attention#2896).
VERSION_4_BACKWARD_MULTIPLE = 32
_MAX_TOKENS = 2**31 - 1 - 128 * (MAX_GRID_SIDE + 1)  # int32 indexes the tokens and 128 spare rows a segment
# Every segment costs at least one block, and 128 float32 rows of scratch in the backward pass.
_MIN_MEAN_LENGTH = 16
WINDOW = 64  # the longest segment that our fused kernel does in one step


@dataclass(frozen=True)
class FlashKernels:
    """A library's varlen kernels. They are given half precision, a positive scale and one aligned head size.

    What they leave in blank rows does not matter.
    """

    forward: Callable[[AttentionCall, Segments], Sequence[Tensor]]
    backward: Callable[[AttentionBackwardCall, Segments], Sequence[Tensor]] | None
    # Whether a tile is loaded whole where it runs past its segment's end, with zero weights to cancel the excess.
    # Zero times NaN is NaN, so such a kernel lets a NaN into the segment before.
    reads_past_segments: bool = False
    source: str = ""  # if not the usual package
    backward_multiple: int = HEAD_MULTIPLE  # The backward kernel's head size is a multiple of this.
    forward_lacks: Lacks = field(default_factory=dict)
    backward_lacks: Lacks = field(default_factory=dict)


def declines(call: Call) -> str | None:
    if reason := devices.why_not_a_recent_gpu(call.device):
        return reason
    assert isinstance(call, AttentionCall)
    if call.dtype not in (torch.float16, torch.bfloat16):
        return f"takes float16 and bfloat16, not {call.dtype}"
    if widest_head(call) > MAX_HEAD_SIZE:
        return f"takes head sizes up to {MAX_HEAD_SIZE}, not {widest_head(call)}"
    for name, count, limit in (
        ("segments", len(call.cu_seqlens) - 1, MAX_GRID_SIDE),
        ("heads", call.q.shape[1], MAX_GRID_SIDE),
        ("tokens", max(call.q.shape[0], call.k.shape[0]), _MAX_TOKENS),
    ):
        if count > limit:
            return f"takes up to {limit:,} {name}, not {count:,}"
    if isinstance(call, AttentionBackwardCall) and call.grad_lse is not None:
        return "takes no gradient of lse"
    return None


def is_fused_on(device: torch.device, dtype: torch.dtype) -> bool:
    return not devices.why_not_a_recent_gpu(device) and dtype in (torch.float16, torch.bfloat16)


def yields_to_triton(call: Call) -> tuple[str, str] | None:
    assert isinstance(call, AttentionCall)
    count, tokens = len(call.cu_seqlens) - 1, max(call.q.shape[0], call.k.shape[0])
    known, known_keys = known_offsets_of(call)
    longest = known.longest if known else call.max_seqlen if has_usable_hint(call) else None
    if isinstance(call, RotaryAttentionCall) and longest is not None and longest <= WINDOW:
        return "triton", "on windows, rotary and attention in one kernel move half the bytes"
    # A bucket of long segments has few empty ones, and its blank images should not decide for the real ones.
    if count <= FEW_SEGMENTS or (known and not isinstance(known, Known) and known.longest > WINDOW):
        return None
    if tokens < _MIN_MEAN_LENGTH * count:
        return "triton", f"{count:,} segments for {tokens:,} tokens: it pays for every segment, empty ones too"
    if not has_usable_hint(call) and not (known and known_keys):
        return (
            "triton",
            f"without max_seqlen it would launch blocks for {tokens:,} tokens in each of {count:,} segments",
        )
    return None


def run(kernels: FlashKernels, call: AttentionCall) -> Any:
    """What `call`, forward or backward, asks for."""
    is_backward = isinstance(call, AttentionBackwardCall)
    kernel = partial(_backward if is_backward else _forward, kernels)
    padded_size = partial(_padded_size, kernels.backward_multiple if is_backward else HEAD_MULTIPLE)
    # On ROCm, strided inputs have given garbage from attention kernels, with no error.
    laid_out = adapters.contiguous_inputs if devices.is_rocm(call.device) else adapters.aligned_inputs
    # Some kernels look up the current device, not their inputs'.
    with torch.cuda.device_of(call.q):
        return adapters.positive_scale(adapters.padded_heads(laid_out(kernel), padded_size))(call)


def _padded_size(multiple: int, size: int) -> int:
    # Past 192 the kernels work at 256 anyway, and PyTorch's backward refuses 200 to 224 on sm_86 and sm_89.
    return MAX_HEAD_SIZE if size > 192 else size + -size % multiple


def _forward(kernels: FlashKernels, call: AttentionCall) -> tuple[Tensor, Tensor]:
    segments = segments_of(call)
    if kernels.reads_past_segments and not segments.is_whole:
        # Keys past the end are masked by assignment, so a value's NaN can move to its key: from there it still
        # reaches the queries that see it, and no others.
        call = replace(call, k=call.k + _nan_unless_finite(call.v).to(call.dtype), v=_finite(call.v, None))
    out, lse = kernels.forward(call, segments)
    if lse.shape != (call.q.shape[1], call.q.shape[0]):
        raise RuntimeError(f"this flash kernel gives an lse of shape {list(lse.shape)}, not [heads, tokens]")
    # Blank rows are found from the offsets. An infinite lse would not do: the kernels give NaN rows one too.
    return _fill(out.contiguous(), segments.blank_queries, 0), _fill_lse(lse.contiguous(), segments, -inf)


def _backward(kernels: FlashKernels, call: AttentionBackwardCall) -> tuple[Tensor, Tensor, Tensor]:
    segments = segments_of(call)
    queries, keys = segments.blank_queries, segments.blank_keys
    key_marks = None
    if kernels.reads_past_segments and not segments.is_whole:
        # A NaN moves to its row's lse, which is read by segment and spreads it to all three gradients.
        marks = _nan_unless_finite(call.out) + _nan_unless_finite(call.grad_out)
        if call.softcap is not None:  # An infinite q or k then gives a finite output, which would hide an overflow.
            marks, key_marks = marks + _nan_unless_finite(call.q), _nan_unless_finite(call.k)
        lse = _fill_lse(call.lse + rearrange(marks, "token head 1 -> head token"), segments, 0)
        q, grad_out = _finite(call.q, queries), _finite(call.grad_out, queries)
        call = replace(call, q=q, k=_finite(call.k, keys), v=_finite(call.v, keys), grad_out=grad_out, lse=lse)
    elif queries is not None and call.cu_seqlens_k is not call.cu_seqlens:
        # A query that sees no key shares a tile with others that do, so its row must be finite.
        q, grad_out = call.q.masked_fill(queries, 0), call.grad_out.masked_fill(queries, 0)
        call = replace(call, q=q, grad_out=grad_out, lse=_fill_lse(call.lse.clone(), segments, 0))
    assert kernels.backward is not None
    grads = kernels.backward(replace(call, lse=call.lse.contiguous()), segments)
    grad_q, grad_k, grad_v = (grad.contiguous() for grad in grads)
    if key_marks is not None:
        grad_k += key_marks
    return _fill(grad_q, queries, 0), _fill(grad_k, keys, 0), _fill(grad_v, keys, 0)


def _nan_unless_finite(x: Tensor) -> Tensor:
    """`[tokens, heads, 1]`: 0 where a head of `x` is finite, and NaN elsewhere."""
    return torch.linalg.vector_norm(x, inf, dim=2, keepdim=True).mul_(0)


def _finite(x: Tensor, blank: Tensor | None) -> Tensor:
    return _fill(x.nan_to_num(0, 0, 0), blank, 0)


def _fill(x: Tensor, blank: Tensor | None, value: float) -> Tensor:
    return x if blank is None else x.masked_fill_(blank, value)


def _fill_lse(lse: Tensor, segments: Segments, value: float) -> Tensor:
    return lse if segments.blank_queries is None else lse.masked_fill_(segments.blank_queries.flatten(), value)
