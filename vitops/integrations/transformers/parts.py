"""What replaces the methods of a tower's submodules. All of it is traced."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from vitops.integrations.transformers.families import Attention
from vitops.ops.attention import varlen_attention
from vitops.ops.rotary_attention import rotary_attention
from vitops.ops.tables import axial_tables


def attention(
    module: Any,
    layers: Attention,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor] | None = None,
    max_seqlen: int | None = None,
    **_: Any,
) -> Tensor | tuple[Tensor, None]:
    if module.attention_dropout and module.training:  # in this order, `train()` alone causes no recompile
        refuse_dropout(module.attention_dropout)
    projected = [
        getattr(module, name)(hidden_states).unflatten(1, (-1, module.head_dim)) for name in layers.projections
    ]
    if len(projected) == 1:
        key_heads = (projected[0].shape[1] - module.num_heads) // 2
        projected = projected[0].split([module.num_heads, key_heads, key_heads], dim=1)
    q, k, v = projected
    if layers.norms:
        q, k = getattr(module, layers.norms[0])(q), getattr(module, layers.norms[1])(k)
    if position_embeddings is None:
        out = varlen_attention(q, k, v, cu_seqlens, scale=module.scaling)
    else:
        cos, sin = position_embeddings
        out = rotary_attention(q, k, v, cos, sin, cu_seqlens, scale=module.scaling)
    out = getattr(module, layers.output)(out.flatten(1))
    return (out, None) if layers.returns_weights else out


def refuse_dropout(probability: float) -> None:
    if probability:
        raise NotImplementedError(
            "vitops has no attention dropout: set attention_dropout to 0 to train a patched tower"
        )


def rotary_tables(module: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Half-width float32 tables. The module's buffer gives only their size: a cast may have rounded its values."""
    rotary_size = 2 * module.inv_freq.shape[0] * position_ids.shape[-1]
    return axial_tables(position_ids.to(x.device), rotary_size, theta=module.config.rope_parameters["rope_theta"])


def patch_projection(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution over exactly one kernel's worth of input is a matrix product, and much faster as one."""
    if x.dim() != weight.dim() or x.shape[1:] != weight.shape[1:]:
        out: Tensor = type(module)._conv_forward(module, x, weight, bias)
        return out
    return F.linear(x.flatten(1), weight.flatten(1), bias).unflatten(1, (-1, *[1] * (x.dim() - 2)))


def resample_per_image(module: Any, embeddings: Tensor, lengths: Tensor, grid_thw: Tensor, *coordinates: Tensor) -> Any:
    """The tower takes `lengths` from our padded offsets, but the module uses them to index the grid's rows."""
    grid_thw = grid_thw.to(embeddings.device)
    return type(module).forward(module, embeddings, grid_thw.prod(1), grid_thw, *coordinates)
