"""SAM's attention on our op. Its input and output are `[B, rows, columns, channels]`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops._internals.private import MissingNameError
from vitops._internals.torch import has_global_hooks
from vitops.integrations.transformers import inspection
from vitops.ops.batches import row_offsets
from vitops.ops.grid_bias_attention import grid_bias_attention


def attend(module: Any, states: Tensor, heads: int, scale: float | None) -> Any:
    """`qkv` and `proj` are called as stock calls them, so adapters and hooks on those see no change."""
    batch, rows, columns, _ = states.shape
    q, k, v = module.qkv(states).reshape(batch * rows * columns, 3, heads, -1).unbind(1)
    grid = q.unflatten(0, (batch, rows, columns))
    row_bias = torch.einsum("byxhd,ykd->byxhk", grid, _for_each_pair(module.rel_pos_h, rows)).flatten(0, 2)
    column_bias = torch.einsum("byxhd,xkd->byxhk", grid, _for_each_pair(module.rel_pos_w, columns)).flatten(0, 2)
    operands = q, k, v, row_bias, column_bias
    out = grid_bias_attention(*operands, row_offsets(grid.flatten(1, 2)), scale=scale)
    if out.requires_grad and not torch.compiler.is_dynamo_compiling():
        out = _TwiceDifferentiable.apply(out, scale, *operands)
        if _may_overwrite_its_input(module.proj):  # Stock's is a copy, and our op keeps its own for the backward pass.
            out = out.clone()
    return module.proj(out.reshape(batch, rows, columns, -1))


def _may_overwrite_its_input(layer: nn.Module) -> bool:
    try:
        return type(layer) is not nn.Linear or not inspection.are_unobserved(layer) or has_global_hooks()
    except MissingNameError:
        return True


def _for_each_pair(table: Tensor, size: int) -> Tensor:
    """`[queries, keys, D]` along one side of the grid, from a table with a row for each distance."""
    if table.shape[0] != 2 * size - 1:
        table = F.interpolate(table.T[None], size=2 * size - 1, mode="linear")[0].T
    places = torch.arange(size, device=table.device)
    return table[places[:, None] - places + (size - 1)]


class _TwiceDifferentiable(torch.autograd.Function):
    """Stock has second derivatives and our op has none, so a backward pass with `create_graph` goes round the op."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, scale: float | None, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.scale = scale
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return grad, None, *[None] * len(needed)
        # The tables were made from q. Without views of their own, q would get their share twice.
        operands = [x.view_as(x) for x in ctx.saved_tensors]
        out = _with_stored_scores(*(x.to(grad.dtype) for x in operands), scale=ctx.scale)
        wanted = [x for x, is_needed in zip(operands, needed, strict=True) if is_needed]
        grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
        return None, None, *(next(grads) if is_needed else None for is_needed in needed)


def _with_stored_scores(*operands: Tensor, scale: float | None) -> Tensor:
    tokens = operands[3].shape[2] * operands[4].shape[2]
    q, k, v, rows, columns = (x.unflatten(0, (-1, tokens)).transpose(1, 2) for x in operands)
    bias = (rows[..., :, None] + columns[..., None, :]).flatten(3)
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale) + bias
    return (scores.softmax(3) @ v).transpose(1, 2).flatten(0, 1)
