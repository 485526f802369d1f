"""`attention`, which stands in for `F.scaled_dot_product_attention`. q, k and v are `[B, H, T, D]`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops.integrations.attention import choice, masks
from vitops.integrations.attention.masks import Packing
from vitops.integrations.tracing import is_readable
from vitops.meta.attention import MAX_SCALE
from vitops.meta.masked import is_fused_by_sdpa, sdpa_output
from vitops.ops.attention import varlen_attention
from vitops.ops.autocast import to_active_dtype
from vitops.ops.batches import batch_attention

# It takes q, k, v and a mask as SDPA does, and gives the answer that the model would have had without us.
Stock = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# This is bound once, or a wrapper that a user puts in its place would be applied twice.
SDPA = F.scaled_dot_product_attention


class Sdpa(NamedTuple):
    """The arguments of one call."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: Any = None
    enable_gqa: bool = False

    def suits_our_op(self) -> bool:
        """This is all that can be said of the call without reading its mask."""
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = self
        if dropout_p or not all(x.dim() == 4 and not x.is_nested for x in (query, key, value)):
            return False
        if choice.is_sdpa_faster(query, key, choice.UNMASKED if mask is None else choice.PADDED):
            return False
        if scale is not None and not (isinstance(scale, (int, float)) and abs(scale) <= MAX_SCALE):
            return False
        if mask is not None and (is_causal or not choice.may_be_packed(mask, query, key)):
            return False
        if not choice.are_heads(query, key, value, enable_gqa) or choice.is_sdpa_wanted():
            return False
        # SDPA's unfused formula has second derivatives, and lets a program write to its inputs and output afterwards.
        return not self.needs_gradients() or is_fused_by_sdpa(query, key, value)

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in (self.query, self.key, self.value))


def if_it_suits(*args: Any, **kwargs: Any) -> Sdpa | None:
    """A later torch may give SDPA an argument that we know nothing of."""
    is_known_call = len(args) <= 6 and all(name in Sdpa._fields[len(args) :] for name in kwargs)
    return call if is_known_call and (call := Sdpa(*args, **kwargs)).suits_our_op() else None


def attention(*args: Any, **kwargs: Any) -> Tensor:
    """SDPA's result for SDPA's arguments: from our op where that can express the call and is faster."""
    if (call := if_it_suits(*args, **kwargs)) is None:
        return SDPA(*args, **kwargs)
    _, _, _, mask, _, is_causal, scale, enable_gqa = call
    # SDPA chooses its kernel, and so its output's strides, by the tensors that autocast has made.
    query, key, value = map(to_active_dtype, (call.query, call.key, call.value))
    out = unmasked(query, key, value, is_causal, scale) if mask is None else None
    if mask is not None and is_readable(mask) and isinstance(packing := read(mask, query, key), Packing):
        sdpa = partial(SDPA, scale=scale, enable_gqa=enable_gqa)
        out = packed(query, key, value, mask, packing, scale, sdpa)
    if out is None:
        return SDPA(*args, **kwargs)
    return with_sdpa_strides(out.transpose(1, 2), query, key, value)


def unmasked(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None, softcap: float | None = None
) -> Tensor | None:
    """The output as `[B, T, H, D]`, or None for a causal call that our op cannot express."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if is_causal and not is_known(k.shape[1] == q.shape[1]):
        # SDPA lines up the first query with the first key, where our op lines up the last ones.
        if not is_known(k.shape[1] >= q.shape[1]):
            return None
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    return batch_attention(q, k, v, scale=scale, causal=is_causal, softcap=softcap)[0]


def read(
    mask: Tensor, query: Tensor, key: Tensor, *, if_it_pays: bool = True, softcap: float | None = None
) -> Packing | str | None:
    """The mask's packing, or why it has none, or None where stock is faster. The mask must pass `may_be_packed`."""
    mask, (rows, _, queries, _) = mask[(None,) * (4 - mask.dim())], query.shape
    real = masks.real_keys(mask)
    if real is not None and (packing := masks.padding(real.expand(rows, -1), queries)):
        return packing
    if if_it_pays and choice.is_stock_faster(query, key, choice.PATTERNED, softcap):
        return None
    if if_it_pays and not choice.is_mask_worth_reading(mask, query, masks.likely_strays(mask), softcap):
        return None
    if (packing := masks.packing_of(mask, rows, queries)) is None:
        return "its attention_mask is more than padding, segments and a window"
    # Rows that are cut out of such a query would take SDPA's fused kernel, whose gradients for them differ.
    if packing.strays is not None and query.stride(3) != 1 and softcap is None:
        return None
    least = 0 if packing.strays is None else int(packing.strays.any(1).sum()) * choice.FOR_EACH_ROW_WITH_STRAYS
    return None if if_it_pays and choice.is_stock_faster(query, key, least, softcap) else packing


def packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    packing: Packing,
    scale: float | None,
    stock: Stock,
    softcap: float | None = None,
) -> Tensor:
    """The output as `[B, T, H, D]`. The queries that follow no pattern go to `stock`, one row at a time."""
    rows, _, queries, _ = query.shape
    q, k, v = tokens(query, packing.queries), tokens(key, packing.keys), tokens(value, packing.keys)
    offsets = packing.offsets, packing.key_offsets
    out = varlen_attention(q, k, v, *offsets, scale=scale, window=packing.window, softcap=softcap)
    if packing.queries is not None:
        out = out.new_zeros(rows * queries, *out.shape[1:]).index_copy_(0, packing.queries, out)
    if packing.strays is not None:
        # The rows are cut apart and joined once. To index each would make the backward pass quadratic in the batch.
        by_row = (x.split(1) for x in (query, key, value, mask.expand(rows, 1, queries, -1)))
        outputs = [
            stock(row_query[:, :, strays], row_key, row_value, row_mask[:, :, strays])[0].transpose(0, 1)
            for row_query, row_key, row_value, row_mask, strays in zip(*by_row, packing.strays, strict=True)
            if strays.any()
        ]
        out.index_copy_(0, packing.strays.flatten().nonzero()[:, 0], torch.cat(outputs).to(out.dtype))
    return out.view(rows, queries, *out.shape[1:])


def tokens(x: Tensor, indices: Tensor | None = None) -> Tensor:
    """`[B, H, T, D]` as our ops take it, with the batch in one sequence."""
    flat = x.transpose(1, 2).flatten(0, 1)
    return flat if indices is None else flat.index_select(0, indices)


def with_sdpa_strides(out: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    wanted = sdpa_output(query, key, value)
    steps = zip(out.shape, out.stride(), wanted.stride(), strict=True)
    return out if all(is_known(size == 1) or is_known(a == b) for size, a, b in steps) else wanted.copy_(out)
