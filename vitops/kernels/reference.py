"""The `reference` backend: plain PyTorch on any device. Read it as the specification.

Its backward, in linear memory, serves every call that no other backend takes.
"""

from collections.abc import Sequence
from math import inf

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from vitops.kernels.backend import Backend
from vitops.kernels.blocks import Block, Span, blocks
from vitops.kernels.calls import FEATURES, AttentionBackwardCall, AttentionCall, RotaryCall, blank_results, tables_of
from vitops.kernels.choice import registry
from vitops.meta.attention import attention_outputs
from vitops.meta.checks import compute_dtype
from vitops.meta.rotary import rotary_outputs
from vitops.meta.scores import check_grid_fits


def _attention_dtype(call: AttentionCall) -> torch.dtype:
    # Wider than the inputs where that is cheap. On a GPU float64 is slow, and some devices have none.
    return torch.float64 if call.dtype == torch.float32 and call.q.is_cpu else compute_dtype(call.dtype)


def _gather(span: Span, x: Tensor, call: AttentionCall) -> Tensor:
    """Rows of `x` widened, with the heads that share a key head side by side."""
    rows = span.of(x).to(_attention_dtype(call))
    return rearrange(rows, "n (hk group) ... -> n hk group ...", hk=call.k.shape[1])


def _scatter(span: Span, x: Tensor, grouped: Tensor) -> None:
    span.of(x).copy_(rearrange(grouped, "n hk group ... -> n (hk group) ..."))


def _scores(q: Tensor, k: Tensor, block: Block, call: AttentionCall) -> tuple[Tensor, Tensor | float]:
    """The scores, and their derivative with respect to q . k."""
    scores = (q @ k.mT).mul_(call.scale)
    derivative: Tensor | float = call.scale
    if call.softcap is not None:
        ratio = (scores / call.softcap).tanh_()
        scores, derivative = ratio * call.softcap, (1 - ratio.square_()).mul_(call.scale)
    if call.alibi_slopes is not None:
        slopes = rearrange(call.alibi_slopes[block.segments], "n (hk group) -> n hk group 1 1", hk=call.k.shape[1])
        aligned = _indices(block.queries, call) + block.keys.length - block.queries.length
        scores -= slopes.to(scores.dtype) * (aligned[:, None] - _indices(block.keys, call)).abs()
    if tables := tables_of(call):
        check_grid_fits([0, block.keys.length], *tables)
        (rows, columns), key = (_gather(block.queries, table, call) for table in tables), _indices(block.keys, call)
        scores += rows[..., key // columns.shape[-1]] + columns[..., key % columns.shape[-1]]
    return scores if block.visible is None else scores.masked_fill_(~block.visible, -inf), derivative


def _indices(span: Span, call: AttentionCall) -> Tensor:
    return torch.arange(span.rows.start, span.rows.stop, device=call.device)


def _weights(scores: Tensor, call: AttentionCall) -> Tensor:
    weights = scores.softmax(-1)
    # A block holds no row that a mask hides whole, but a bias may hide one.
    return weights if call.row_bias is None else weights.masked_fill_(scores.amax(-1, keepdim=True) == -inf, 0)


def attention(call: AttentionCall) -> tuple[Tensor, Tensor]:
    out, lse = blank_results(call)
    for block in blocks(call):
        q = _gather(block.queries, call.q, call)
        k, v = _gather(block.keys, call.k, call), _gather(block.keys, call.v, call)
        scores, _ = _scores(q, k, block, call)
        _scatter(block.queries, out, _weights(scores, call) @ v)
        _scatter(block.queries, lse.T, scores.logsumexp(-1))
    return out, lse


def log_sum_exp(call: AttentionCall) -> Tensor:
    """lse alone, for kernels that give none."""
    lse = attention_outputs(call.q, call.v)[1].fill_(-inf)
    for block in blocks(call):
        q, k = _gather(block.queries, call.q, call), _gather(block.keys, call.k, call)
        _scatter(block.queries, lse.T, _scores(q, k, block, call)[0].logsumexp(-1))
    return lse


def attention_backward(call: AttentionBackwardCall) -> tuple[Tensor, ...]:
    grad_q, *grad_tables = (x.new_zeros(x.shape) for x in (call.q, *tables_of(call)))
    # Several blocks add to a key's gradient, so it is rounded only at the end.
    grad_k, grad_v = (x.new_zeros(x.shape, dtype=_attention_dtype(call)) for x in (call.k, call.v))
    for block in blocks(call):
        q, grad_out = _gather(block.queries, call.q, call), _gather(block.queries, call.grad_out, call)
        k, v = _gather(block.keys, call.k, call), _gather(block.keys, call.v, call)
        # A block holds whole rows, so the rounded `out` and `lse` are not needed.
        scores, derivative = _scores(q, k, block, call)
        weights, grad_weights = _weights(scores, call), grad_out @ v.mT
        # Rounded weights do not quite sum to 1, and the subtraction below would magnify the difference.
        row_term = (weights * grad_weights).sum(-1) / weights.sum(-1).clamp(min=0.5)
        if call.grad_lse is not None:
            row_term -= _gather(block.queries, call.grad_lse.T, call)
        grad_scores = grad_weights.sub_(row_term[..., None]).mul_(weights)
        if grad_tables:
            _scatter_table_gradients(block, grad_scores, *grad_tables)
        grad_products = grad_scores.mul_(derivative)
        _scatter(block.queries, grad_q, grad_products @ k)
        block.keys.of(grad_k).add_(reduce(grad_products.mT @ q, "n hk group key d -> n hk key d", "sum"))
        block.keys.of(grad_v).add_(reduce(weights.mT @ grad_out, "n hk group key d -> n hk key d", "sum"))
    return grad_q, grad_k.to(call.dtype), grad_v.to(call.dtype), *grad_tables


def _scatter_table_gradients(block: Block, grad_scores: Tensor, grad_rows: Tensor, grad_columns: Tensor) -> None:
    keys = grad_scores.shape[-1]
    columns = min(grad_columns.shape[2], keys)
    by_place = F.pad(grad_scores, (0, -keys % columns)).unflatten(-1, (-1, columns))
    _scatter(block.queries, grad_rows[..., : by_place.shape[-2]], by_place.sum(-1))
    _scatter(block.queries, grad_columns[..., :columns], by_place.sum(-2))


def _pairs(x: Tensor, count: int, interleaved: bool) -> Tensor:
    """A view of the rotated channels as `[2, ..., count]`: each pair's first channel, and its second."""
    layout = "... (pair two) -> two ... pair" if interleaved else "... (two pair) -> two ... pair"
    return rearrange(x[..., : 2 * count], layout, two=2, pair=count)


def _rotary_dtype(x: Tensor, cos: Tensor) -> torch.dtype:
    return torch.promote_types(compute_dtype(x.dtype), cos.dtype)


def rotary(call: RotaryCall) -> tuple[Tensor, ...]:
    count, dtype = call.cos.shape[-1], _rotary_dtype(call.xs[0], call.cos)
    cos, sin = (rearrange(table.to(dtype), "b t pair -> b t 1 pair") for table in (call.cos, call.sin))
    if call.inverse:
        sin = -sin
    outs = rotary_outputs(call.xs)
    for x, out in zip(call.xs, outs, strict=True):
        pairs = _pairs(x, count, call.interleaved)
        (first_cos, second_cos), (first_sin, second_sin) = pairs * cos, pairs * sin
        out_first, out_second = _pairs(out, count, call.interleaved)
        out_first.copy_(first_cos - second_sin)
        out_second.copy_(second_cos + first_sin)
        if 2 * count < x.shape[-1]:
            out[..., 2 * count :] = x[..., 2 * count :]
    return outs


def rotary_table_gradients(
    grads: Sequence[Tensor], xs: Sequence[Tensor], cos: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """`grad_cos` and `grad_sin`. Tables are seldom trained, so every backend shares this."""
    count, dtype = cos.shape[-1], _rotary_dtype(xs[0], cos)
    grad_cos, grad_sin = (cos.new_zeros(cos.shape, dtype=dtype) for _ in range(2))
    if xs[0].numel() and count:
        for grad, x in zip(grads, xs, strict=True):
            first, second = _pairs(x, count, interleaved).to(dtype)
            grad_first, grad_second = _pairs(grad, count, interleaved).to(dtype)
            grad_cos += (grad_first * first + grad_second * second).sum(-2).sum_to_size(cos.shape)
            grad_sin += (grad_second * first - grad_first * second).sum(-2).sum_to_size(cos.shape)
    return grad_cos.to(cos.dtype), grad_sin.to(cos.dtype)


registry.add(
    Backend(
        "reference",
        0,
        attention=attention,
        attention_backward=attention_backward,
        rotary=rotary,
        features=FEATURES,
        checks_offsets=True,
    )
)
