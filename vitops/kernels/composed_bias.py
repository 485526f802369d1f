"""A grid's bias for a kernel that has none: both tables join the scaled q, and one-hot rows and columns join k.

The product of the two wider heads is then the biased score, and the tables' gradients are the end of q's.
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitops.kernels import devices
from vitops.kernels.calls import AnyAttention, AttentionBackwardCall, AttentionCall, tables_of

# A bias under `_COARSE` becomes `_FAINT`, and -inf becomes `_HIDDEN`, since -inf times a one-hot zero would be NaN. Any
# sum of two is a power of two in float32, as flash-attn needs: it subtracts a rounded product from an exact one.
_COARSE, _FAINT, _HIDDEN = -(2.0**24), -(2.0**96), -(2.0**124)
# float16's tables are divided by this, and k's ones multiplied, so that a hidden key is far below any other.
_FLOAT16_GAIN = 4


class _Places(NamedTuple):
    """For each token, `[T, 1, 1]`."""

    key: Tensor  # This is its index in its segment.
    length: Tensor  # This is its segment's, and is 0 past the last offset.


def shapes_of(call: AnyAttention) -> AnyAttention:
    """The composed call as a backend's checks need it, with no memory behind its q and k."""
    width = call.q.shape[2] + sum(table.shape[2] for table in tables_of(call))
    q, k = (x.new_empty(width).expand(*x.shape[:2], -1) for x in (call.q, call.k))
    return replace(call, q=q, k=k, scale=1.0, row_bias=None, column_bias=None)


def run(kernel: Callable[[Any], Any], call: AttentionCall) -> Any:
    """What `call`, forward or backward, asks for."""
    rows, columns = tables_of(call)
    places = _places(call)
    is_blank = _sees_no_key(rows, columns, places)
    gain = _FLOAT16_GAIN if call.dtype == torch.float16 else 1
    q = torch.cat([call.q * call.scale, _finite(rows), _finite(columns)], dim=2)
    row, column = (places.key // columns.shape[2]).clamp_(max=rows.shape[2] - 1), places.key % columns.shape[2]
    one_hots = [
        (place == torch.arange(table.shape[2], device=call.device)).to(call.dtype) * gain
        for place, table in ((row, rows), (column, columns))
    ]
    k = torch.cat([call.k, *(each.expand(-1, call.k.shape[1], -1) for each in one_hots)], dim=2)
    plain = replace(call, q=q.masked_fill_(is_blank, 0), k=k, scale=1.0, row_bias=None, column_bias=None)
    by_head = is_blank[:, :, 0].T
    if not isinstance(plain, AttentionBackwardCall):
        out, lse = kernel(plain)
        return out.masked_fill_(is_blank, 0), lse.masked_fill_(by_head, -inf)
    # To the kernel such a row sees every key, so it must add nothing.
    grad_lse = None if plain.grad_lse is None else plain.grad_lse.masked_fill(by_head, 0)
    lse, grad_out = plain.lse.masked_fill(by_head, 0), plain.grad_out.masked_fill(is_blank, 0)
    grad_q, grad_k, grad_v = kernel(replace(plain, lse=lse, grad_out=grad_out, grad_lse=grad_lse))
    grad_q, *tables = grad_q.split([call.q.shape[2], rows.shape[2], columns.shape[2]], dim=2)
    grad_k, *tables = (
        x.clone(memory_format=torch.contiguous_format) for x in (grad_k[..., : call.k.shape[2]], *tables)
    )
    return (grad_q * call.scale).contiguous(), grad_k, grad_v, *(x.div_(gain) for x in tables)


def _finite(table: Tensor) -> Tensor:
    if table.dtype == torch.float16:
        return (table / _FLOAT16_GAIN).clamp_(min=torch.finfo(torch.float16).min)
    return table.masked_fill(table < _COARSE, _FAINT).masked_fill_(table == -inf, _HIDDEN)


def _places(call: AttentionCall) -> _Places:
    """It does not wait for the device, and any offsets give places that are not negative."""
    offsets, tokens = devices.send(call.cu_seqlens.to(torch.int64, copy=True), call.device), len(call.q)
    token = torch.arange(tokens, device=call.device)
    segment = (torch.searchsorted(offsets.contiguous(), token, right=True) - 1).clamp_(0, len(offsets) - 2)
    start, end = offsets[segment], offsets[segment + 1]
    return _Places((token - start).clamp_(min=0).view(-1, 1, 1), ((end - start) * (token < end)).view(-1, 1, 1))


def _sees_no_key(rows: Tensor, columns: Tensor, places: _Places) -> Tensor:
    """`[T, H, 1]`. The first row and the first column that a query sees hold the first key that it sees."""

    def first_seen(table: Tensor) -> Tensor:
        return ((table != -inf).cumsum(2, dtype=torch.int32) == 0).sum(2, keepdim=True)

    row, column = first_seen(rows), first_seen(columns)
    return (column == columns.shape[2]) | (row * columns.shape[2] + column >= places.length)
