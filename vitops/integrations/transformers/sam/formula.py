"""SAM's attention on our op. Its input and output are `[B, rows, columns, channels]`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops.integrations.attention.twice import twice_differentiable
from vitops.integrations.watching import HOOKS, USER_CODE, why_watched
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
        out = twice_differentiable(out, partial(_with_stored_scores, scale=scale), *operands)
        # A user's code may overwrite it. Stock's is a copy, and our op keeps its own for the backward pass.
        if type(module.proj) is not nn.Linear or why_watched(HOOKS | USER_CODE, [module.proj]):
            out = out.clone()
    return module.proj(out.reshape(batch, rows, columns, -1))


def _for_each_pair(table: Tensor, size: int) -> Tensor:
    """`[queries, keys, D]` along one side of the grid, from a table with a row for each distance."""
    if table.shape[0] != 2 * size - 1:
        table = F.interpolate(table.T[None], size=2 * size - 1, mode="linear")[0].T
    places = torch.arange(size, device=table.device)
    return table[places[:, None] - places + (size - 1)]


def _with_stored_scores(*operands: Tensor, scale: float | None) -> Tensor:
    tokens = operands[3].shape[2] * operands[4].shape[2]
    q, k, v, rows, columns = (x.unflatten(0, (-1, tokens)).transpose(1, 2) for x in operands)
    bias = (rows[..., :, None] + columns[..., None, :]).flatten(3)
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale) + bias
    return (scores.softmax(3) @ v).transpose(1, 2).flatten(0, 1)
