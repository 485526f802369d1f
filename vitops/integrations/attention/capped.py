"""A soft cap under a dense mask in a compiled graph, where a private op reads the mask at run time.

SDPA has no cap, so what our op cannot express goes to the formula of eager attention.
"""

from functools import partial

import torch
from einops import rearrange
from torch import Tensor

from vitops.integrations.attention import call, choice, recomputed
from vitops.integrations.attention.masks import Packing


def in_graph(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, softcap: float) -> Tensor:
    """q, k and v are `[B, H, T, D]`, and the output is `[B, T, H, D]`. The mask holds floats, and may be packed."""
    query, key, value = (x.to(choice.autocast_dtype(x)) for x in (query, key, value))
    return _op(query, key, value, mask, scale, softcap)  # type: ignore[no-any-return]


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, softcap: float) -> Tensor:
    eager = partial(_eager, scale=query.shape[3] ** -0.5 if scale is None else scale, softcap=softcap)
    is_small = choice.is_stock_faster(query, key, choice.PADDED, softcap)
    if not is_small and isinstance(packing := call.read(mask, query, key, softcap=softcap), Packing):
        return call.packed(query, key, value, mask, packing, scale, eager, softcap)
    return eager(query, key, value, mask).transpose(1, 2).contiguous()


def _eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float) -> Tensor:
    # The queries of the heads that share a key head go in one product, so no key is copied.
    grouped = rearrange(query, "b (hk group) t d -> b hk (group t) d", hk=key.shape[1])
    products = (grouped @ key.mT).view(*query.shape[:3], key.shape[2])
    scores = (products * (scale / softcap)).tanh() * softcap + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    return (weights.view(*grouped.shape[:3], key.shape[2]) @ value).view(*query.shape[:3], value.shape[3])


_op = recomputed.define(
    "capped_attention",
    "Tensor mask, float? scale, float softcap",
    _attention,
    lambda query, key, value, *rest: query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]),
)
