"""The kernels: each packs a call into a struct of structs.py, field by field, and hands it to the library.

The fields are written out, because each Python call here shows in a call on a few tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitops.kernels.calls import (
    AttentionBackwardCall,
    AttentionCall,
    RotaryAttentionCall,
    RotaryCall,
    empty_gradients,
    tables_of,
)
from vitops.kernels.cpu import library, structs
from vitops.kernels.cpu.library import DTYPES, Library
from vitops.meta import linear as floats
from vitops.meta.attention import attention_outputs
from vitops.meta.int8 import Operands, linear_output, round_outputs
from vitops.meta.rotary import rotary_outputs

LARGEST_HEAD = 1 << 24
FEW_TOKENS = 16  # kFewTokens in csrc/kernels.h
# From so many tokens on, oneDNN may multiply int8 with AMX. At 64, its passes over the sums outlast our kernel.
TOKENS_FOR_AMX = 128

_NO_TABLES = (0,) * len(structs.TABLES)
_NO_ROW_VALUES = (0,) * len(structs.ROW_VALUES)
_NO_OFFSETS, _NO_MASK = (0,) * 3, (0,) * 5
_NO_CHANGES = (0,) * len(structs.CHANGES)
_ERRORS = {
    1: (MemoryError, "the cpu backend could not allocate its working memory"),
    2: (ValueError, "cu_seqlens and cu_seqlens_k must start at 0, never fall, and end at or before the tokens given"),
    3: (ValueError, "the cpu backend was given sizes that do not fit together"),
}


def attention(call: AttentionCall, tables: tuple[int, ...] = _NO_TABLES) -> tuple[Tensor, Tensor]:
    loaded, (out, lse) = library.load(), attention_outputs(call.q, call.v)
    fields = structs.FORWARD.pack(*_attention_fields(loaded, call), *tables, out.data_ptr(), lse.data_ptr())
    if status := loaded.forward(fields):
        raise _error(status)
    return out, lse


def rotary_attention(call: RotaryAttentionCall) -> tuple[Tensor, Tensor]:
    (cos, cos_strides), (sin, sin_strides) = _table(call.cos), _table(call.sin)
    tables = cos.data_ptr(), sin.data_ptr(), cos_strides[0], sin_strides[0], cos.shape[1], call.interleaved
    return attention(call, tables)


def attention_backward(call: AttentionBackwardCall) -> tuple[Tensor, ...]:
    loaded, grads = library.load(), empty_gradients(call)
    fields = structs.BACKWARD.pack(
        *_attention_fields(loaded, call),
        *_strided(call.out),
        *_strided(call.grad_out),
        *_strided(call.lse),
        *(_NO_ROW_VALUES if call.grad_lse is None else _strided(call.grad_lse)),
        *[*(grad.data_ptr() for grad in grads), 0, 0][:5],
    )
    if status := loaded.backward(fields):
        raise _error(status)
    return grads


def rotary(call: RotaryCall) -> tuple[Tensor, ...]:
    loaded, outs = library.load(), rotary_outputs(call.xs)
    (cos, cos_strides), (sin, sin_strides) = _table(call.cos), _table(call.sin)
    for index, x in enumerate(call.xs):
        strides = x.stride()
        # With no batch dimension, the first strides stand in for its own, and are never used.
        fields = structs.ROTARY.pack(
            loaded.isa, DTYPES[x.dtype], torch.get_num_threads(), loaded.parallel,
            *(1, *x.shape)[-4:], call.inverse,
            strides[0], cos_strides[0], sin_strides[0],
            x.data_ptr(), *strides[-3:],
            cos.data_ptr(), sin.data_ptr(), cos_strides[-2], sin_strides[-2], cos.shape[-1], call.interleaved,
            outs[index].data_ptr(),
        )  # fmt: skip
        if status := loaded.rotary(fields):
            raise _error(status)
    return outs


def round_rows(x: Tensor, norm: Sequence[Tensor] = (), epsilon: float = 0) -> tuple[Tensor, Tensor, Tensor]:
    """`norm` is the weight and the bias, in x's dtype, of a layer norm that comes first."""
    norm = [each.contiguous() for each in norm]
    loaded, channels, (codes, scales, zero_points) = library.load(), x.shape[-1], round_outputs(x)
    rows, stride = x, channels
    if not x.is_contiguous():
        rows = x.reshape(-1, channels)
        rows, stride = (rows, rows.stride(0)) if rows.stride(1) == 1 else (rows.contiguous(), channels)
    fields = structs.ROUNDING.pack(
        loaded.isa, DTYPES[x.dtype], torch.get_num_threads(), loaded.parallel,
        scales.numel(), channels, codes.shape[-1], stride, epsilon,
        rows.data_ptr(), *([each.data_ptr() for each in norm] or (0, 0)),
        codes.data_ptr(), zero_points.data_ptr(), scales.data_ptr(),
    )  # fmt: skip
    if status := loaded.round(fields):
        raise _error(status)
    return codes, scales, zero_points


def _as_matrix(x: Tensor, inputs: int) -> tuple[Tensor, int, bool]:
    """The rows of `x`, their stride, and whether they are transposed. Rows that the kernel cannot read are copied."""
    if x.is_contiguous() and x.data_ptr() % 4 == 0:
        return x, inputs, False
    x = x.reshape(-1, inputs)
    (stride, step), size = x.stride(), x.itemsize
    if step == 1 and (stride * size | x.data_ptr()) % 4 == 0:
        return x, stride, False
    return (x, step, True) if stride == 1 and size == 4 else (x.new_empty(x.shape).copy_(x), inputs, False)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    """`x` is `[..., K]`. No operand is empty, and unless the tokens are few, rows have a multiple of four bytes."""
    return _multiply(floats.linear_output(x, weight), x, weight, bias, activation, residual, None)


def int8_linear(operands: Operands) -> Tensor:
    """Rows have a multiple of four bytes."""
    codes, scales, zero_points, weight, weight_scales, bias, _, activation, residual = operands
    terms = zero_points.contiguous(), scales.contiguous(), weight_scales.contiguous()
    return _multiply(linear_output(operands), codes, weight, bias, activation, residual, terms)


def linear_of_few(
    x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, channels: int
) -> Tensor | None:
    """A small product in the fewest steps, or None for any call but a valid one of dense tensors.

    `channels` is the width that x must have. With `scales`, the weight is int8, and the kernel rounds x first.
    """
    loaded, shape, dtype, (outputs, inputs) = library.load(), x.shape, x.dtype, weight.shape
    tokens = x.numel() // channels
    if not (
        0 < tokens <= (FEW_TOKENS if scales is None else TOKENS_FOR_AMX - 1)
        and shape[-1] == channels
        and dtype in DTYPES
        and weight.dtype is (dtype if scales is None else torch.int8)
        and (x.is_cpu and weight.is_cpu and x.is_contiguous() and weight.is_contiguous())
        and (
            bias is None or (bias.dtype is dtype and bias.shape == (outputs,) and bias.is_cpu and bias.is_contiguous())
        )
    ):
        return None
    out = x.new_empty((*shape[:-1], outputs))
    fields = structs.LINEAR.pack(
        loaded.isa, DTYPES[dtype], torch.get_num_threads(), loaded.parallel,
        tokens, inputs, outputs, 0 if scales is None else channels, loaded.isa in loaded.vnni_isas, 0,
        x.data_ptr(), channels, 0, weight.data_ptr(), inputs, 0,
        0 if bias is None else bias.data_ptr(), 0, 0, 0, 0 if scales is None else scales.data_ptr(), out.data_ptr(),
    )  # fmt: skip
    return None if loaded.linear(fields) else out


def _multiply(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    int8_terms: tuple[Tensor, Tensor, Tensor] | None,
) -> Tensor:
    loaded, (outputs, inputs) = library.load(), weight.shape
    x, x_stride, is_x_transposed = _as_matrix(x, inputs)
    weight, weight_stride, is_weight_transposed = _as_matrix(weight, inputs)
    bias = None if bias is None else bias.contiguous()
    residual = None if residual is None else residual.contiguous()
    fields = structs.LINEAR.pack(
        loaded.isa, DTYPES[out.dtype], torch.get_num_threads(), loaded.parallel,
        x.numel() // inputs, inputs, outputs, 0, loaded.isa in loaded.vnni_isas, floats.ACTIVATIONS.index(activation),
        x.data_ptr(), x_stride, is_x_transposed, weight.data_ptr(), weight_stride, is_weight_transposed,
        0 if bias is None else bias.data_ptr(), 0 if residual is None else residual.data_ptr(),
        *([each.data_ptr() for each in int8_terms] if int8_terms else (0, 0, 0)), out.data_ptr(),
    )  # fmt: skip
    if status := loaded.linear(fields):
        raise _error(status)
    return out


def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    starts: Tensor | None,
    scale: float | None,
    window: Sequence[int],
    softcap: float | None,
    mask: Tensor | None = None,
) -> Tensor:
    """q, k and v are `[B, T, H, D]`, and the mask is `[B, T, H, L]`. In each, the last stride is 1."""
    loaded, shape, (_, keys, key_heads, value_size) = library.load(), q.shape, v.shape
    out = q.new_empty((*shape[:3], value_size))
    fields = structs.CACHED.pack(
        loaded.isa, DTYPES[q.dtype], torch.get_num_threads(), loaded.parallel,
        *shape, keys, key_heads, value_size, *window, shape[3] ** -0.5 if scale is None else scale, softcap or 0,
        q.data_ptr(), *q.stride()[:3], k.data_ptr(), *k.stride()[:3], v.data_ptr(), *v.stride()[:3],
        *(_NO_OFFSETS if lengths is None else (*_strided(lengths), lengths.itemsize)),
        *(_NO_OFFSETS if starts is None else (*_strided(starts), starts.itemsize)),
        *(_NO_MASK if mask is None else (*_strided(mask)[:4], mask.itemsize)), out.data_ptr(),
    )  # fmt: skip
    if status := loaded.cached(fields):
        raise _error(status)
    return out


def spin(dtype: torch.dtype, rounds: int) -> int:
    """Keep one core at its peak for `rounds` rounds. Returns the floating-point operations done."""
    loaded = library.load()
    operations: int = loaded.spin(structs.LAUNCH.pack(loaded.isa, DTYPES[dtype], 1, loaded.parallel), rounds)
    return operations


def _error(status: int) -> Exception:
    error, message = _ERRORS[status]
    return error(message)


def _strided(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *x.stride()


def _attention_fields(loaded: Library, call: AttentionCall) -> tuple[float, ...]:
    q, k, v, q_offsets, k_offsets = call.q, call.k, call.v, call.cu_seqlens, call.cu_seqlens_k
    return (
        loaded.isa, DTYPES[q.dtype], torch.get_num_threads(), loaded.parallel,
        *q.shape, *v.shape, q_offsets.numel() - 1, *call.window, call.scale,
        q.data_ptr(), *q.stride(), k.data_ptr(), *k.stride(), v.data_ptr(), *v.stride(),
        q_offsets.data_ptr(), *q_offsets.stride(), q_offsets.itemsize,
        k_offsets.data_ptr(), *k_offsets.stride(), k_offsets.itemsize,
        *(_NO_CHANGES if call.softcap is call.alibi_slopes is call.row_bias is None else _change_fields(call)),
    )  # fmt: skip


def _change_fields(call: AttentionCall) -> tuple[float, ...]:
    slopes = (0, 0, 0) if call.alibi_slopes is None else _strided(call.alibi_slopes)
    tables = tables_of(call)
    grid = [table.shape[2] for table in tables] + [field for table in tables for field in _strided(table)]
    return (call.softcap or 0, *slopes, *grid, *_NO_CHANGES)[: len(_NO_CHANGES)]


def _table(table: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """In float32 with neighbouring columns, and its strides. It is smaller than a head, so a copy costs little."""
    strides = table.stride()
    if table.dtype is torch.float32 and strides[-1] == 1:
        return table, strides
    table = table.float().contiguous()
    return table, table.stride()
