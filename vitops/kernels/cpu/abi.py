"""The kernels: each packs a call into a struct of csrc/abi.h, field by field, and hands it to the library."""

from struct import Struct

import torch
from torch import Tensor

from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall, RotaryCall
from vitops.kernels.cpu import library
from vitops.meta.attention import attention_gradients, attention_outputs
from vitops.meta.rotary import rotary_outputs

LARGEST_HEAD = 1 << 24

# One `pack` is quicker than filling a ctypes.Structure, which shows on a call of a few tokens.
_LAUNCH, _TENSOR, _ROW_VALUES, _OFFSETS, _TABLES = "3qP", "P3q", "P2q", "P2q", "2P4q"
_ATTENTION = f"{_LAUNCH} 9qd {_TENSOR * 3} {_OFFSETS * 2}"
_FORWARD = Struct(f"{_ATTENTION} {_TABLES} 2P")
_BACKWARD = Struct(f"{_ATTENTION} {_TENSOR * 2} {_ROW_VALUES * 2} 3P")
_ROTARY = Struct(f"{_LAUNCH} 8q {_TENSOR} {_TABLES} P")
_NO_TABLES = (0,) * 6
_ERRORS = {
    1: (MemoryError, "the cpu backend could not allocate its working memory"),
    2: (ValueError, "cu_seqlens and cu_seqlens_k must start at 0, never fall, and end at or before the tokens given"),
    3: (ValueError, "the cpu backend was given sizes that do not fit together"),
}


def attention(call: AttentionCall, tables: tuple[int, ...] = _NO_TABLES) -> tuple[Tensor, Tensor]:
    out, lse = attention_outputs(call.q, call.v)
    _check(library.load().forward(_FORWARD.pack(*_attention_fields(call), *tables, out.data_ptr(), lse.data_ptr())))
    return out, lse


def rotary_attention(call: RotaryAttentionCall) -> tuple[Tensor, Tensor]:
    cos, sin = _table(call.cos), _table(call.sin)
    return attention(call, _table_fields(cos, sin, call.interleaved))


def attention_backward(call: AttentionBackwardCall) -> tuple[Tensor, Tensor, Tensor]:
    grads = attention_gradients(call.q, call.k, call.v)
    fields = _BACKWARD.pack(
        *_attention_fields(call),
        *_strided(call.out),
        *_strided(call.grad_out),
        *_strided(call.lse),
        *((0, 0, 0) if call.grad_lse is None else _strided(call.grad_lse)),
        *(grad.data_ptr() for grad in grads),
    )
    _check(library.load().backward(fields))
    return grads


def rotary(call: RotaryCall) -> tuple[Tensor, ...]:
    cos, sin = _table(call.cos), _table(call.sin)
    outs = rotary_outputs(call.xs)
    for x, out in zip(call.xs, outs, strict=True):
        fields = _ROTARY.pack(
            *_launch(x.dtype),
            *x.shape,
            call.inverse,
            *(each.stride(0) for each in (x, cos, sin)),
            x.data_ptr(),
            *x.stride()[1:],
            *_table_fields(cos, sin, call.interleaved),
            out.data_ptr(),
        )
        _check(library.load().rotary(fields))
    return outs


def spin(dtype: torch.dtype, rounds: int) -> int:
    """Keep one core at its peak for `rounds` rounds. Returns the floating-point operations done."""
    operations: int = library.load().spin(Struct(_LAUNCH).pack(*_launch(dtype)), rounds)
    return operations


def _check(status: int) -> None:
    if status:
        error, message = _ERRORS[status]
        raise error(message)


def _launch(dtype: torch.dtype) -> tuple[int, ...]:
    loaded = library.load()
    return loaded.isa, library.DTYPES[dtype], torch.get_num_threads(), loaded.parallel


def _strided(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *x.stride()


def _attention_fields(call: AttentionCall) -> tuple[float, ...]:
    q, k, v, q_offsets, k_offsets = call.q, call.k, call.v, call.cu_seqlens, call.cu_seqlens_k
    # Written out, because each Python call here shows in a call on a few tokens.
    return (
        *_launch(q.dtype), *q.shape, *v.shape, q_offsets.numel() - 1, *call.window, call.scale,
        q.data_ptr(), *q.stride(), k.data_ptr(), *k.stride(), v.data_ptr(), *v.stride(),
        q_offsets.data_ptr(), *q_offsets.stride(), q_offsets.itemsize,
        k_offsets.data_ptr(), *k_offsets.stride(), k_offsets.itemsize,
    )  # fmt: skip


def _table(table: Tensor) -> Tensor:
    """In float32 with neighbouring columns. A table is smaller than one head of x, so a copy costs little."""
    table = table.float()
    return table if table.stride(-1) == 1 else table.contiguous()


def _table_fields(cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[int, ...]:
    """The caller keeps the tables alive."""
    return cos.data_ptr(), sin.data_ptr(), cos.stride(-2), sin.stride(-2), cos.shape[-1], interleaved
