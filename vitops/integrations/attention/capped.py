"""A soft cap under a dense mask in a compiled graph, where `masked_attention` reads the mask at run time.

SDPA has no cap, so what our kernels cannot express goes to the formula of eager attention.
"""

from functools import partial

import torch
from einops import rearrange
from torch import Tensor

from vitops.integrations.attention import call, choice, ops
from vitops.integrations.attention.masks import Packing
from vitops.ops.autocast import to_active_dtype


def in_graph(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, softcap: float) -> Tensor:
    """q, k and v are `[B, H, T, D]`, and the output is `[B, T, H, D]`. The mask holds floats, and may be packed."""
    query, key, value = (to_active_dtype(x) for x in (query, key, value))
    return ops.masked_attention(query, key, value, mask, False, scale, softcap).transpose(1, 2)  # type: ignore[no-any-return]


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, softcap: float) -> Tensor:
    """The output as `[B, T, H, D]`."""
    eager = partial(_eager, scale=query.shape[3] ** -0.5 if scale is None else scale, softcap=softcap)
    may_pay = not choice.is_stock_faster(query, key, choice.PADDED, softcap) and query.numel() and key.numel()
    packing = (
        call.read(mask, query, key, softcap=softcap) if may_pay and choice.may_be_packed(mask, query, key) else None
    )
    if isinstance(packing, Packing):
        return call.packed(query, key, value, mask, packing, scale, eager, softcap)
    return eager(query, key, value, mask).transpose(1, 2).contiguous()


def _eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float) -> Tensor:
    # The queries of the heads that share a key head go in one product, so no key is copied.
    grouped = rearrange(query, "b (hk group) t d -> b hk (group t) d", hk=key.shape[1])
    products = (grouped @ key.mT).view(*query.shape[:3], key.shape[2])
    scores = (products * (scale / softcap)).tanh() * softcap + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    return (weights.view(*grouped.shape[:3], key.shape[2]) @ value).view(*query.shape[:3], value.shape[3])
