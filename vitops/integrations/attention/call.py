"""`attention`, which stands in for `F.scaled_dot_product_attention`. q, k and v are `[B, H, T, D]`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops._internals.torch import SDPA as SDPA
from vitops.integrations.attention import choice, masks, step
from vitops.integrations.attention.masks import Packing
from vitops.integrations.attention.twice import twice_differentiable
from vitops.integrations.threads import on_its_own_thread
from vitops.integrations.watching import is_readable, is_traced
from vitops.meta.attention import MAX_SCALE
from vitops.meta.masked import is_fused_by_sdpa, sdpa_output
from vitops.ops.attention import varlen_attention
from vitops.ops.autocast import to_active_dtype
from vitops.ops.batches import batch_attention

# It takes q, k, v and a mask as SDPA does, and gives the answer that the model would have had without us.
Stock = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

NO_DROPOUT = "vitops has no attention dropout: set it to 0"
IS_AS_FAST = "SDPA is as fast for this size, dtype and device"
SDPA_IS_WANTED = "sdpa_kernel, torch.func or forward-mode AD is active: call the model outside it"
IS_NO_PATTERN = "its attention_mask is more than padding, segments and a window"
IS_A_BIAS = "its mask is a bias that differs by head or learns, which only SDPA takes"


def _fuses_three_dims() -> bool:
    """torch 2.14 does, and 2.9 does not. The fused kernel gives its output the query's strides."""
    x = torch.zeros(2, 2, 2, device="cpu").transpose(0, 1)
    return not SDPA(x, x, x).is_contiguous()


_FUSES_THREE_DIMS = on_its_own_thread(_fuses_three_dims)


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

    def keywords(self) -> dict[str, Any]:
        return {"scale": self.scale, "enable_gqa": self.enable_gqa}

    def has_plain_scale(self) -> bool:
        return self.scale is None or (isinstance(self.scale, (int, float)) and abs(self.scale) <= MAX_SCALE)

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in (self.query, self.key, self.value))

    def is_fused(self) -> bool:
        """Otherwise SDPA works its formula out step by step, and stores the scores."""
        mask, dims = self.attn_mask, self.query.dim()
        has_its_dims = _FUSES_THREE_DIMS if dims == 3 else dims == 4 and (mask is None or mask.dim() != 3)
        return has_its_dims and is_fused_by_sdpa(self.query, self.key, self.value)

    def with_heads(self) -> "Sdpa":
        """A call of three dimensions as one of four. Its first counts the heads, unless the mask differs along it."""
        query, key, value, mask = self[:4]
        if not query.dim() == key.dim() == value.dim() == 3 or (mask is not None and mask.dim() > 3):
            return self
        if mask is None or mask.dim() < 3 or is_known(mask.shape[0] == 1):
            return Sdpa(query[None], key[None], value[None], *self[3:])
        return Sdpa(query[:, None], key[:, None], value[:, None], mask[:, None], *self[4:])

    def why_unsuited(self) -> str | None:
        """All that can be said of a call of four dimensions without reading its mask."""
        query, key, value, mask, dropout_p, is_causal, _, enable_gqa = self
        if dropout_p:
            return NO_DROPOUT
        unusual = "its q, k and v are not [batch, heads, tokens, channels] or [heads, tokens, channels]: reshape them"
        if not all(x.dim() == 4 for x in (query, key, value)):
            return unusual
        if choice.is_sdpa_faster(query, key, choice.UNMASKED if mask is None else choice.PADDED):
            return IS_AS_FAST
        if mask is not None and (is_causal or not choice.may_be_packed(mask, query, key)):
            return IS_A_BIAS
        if not self.has_plain_scale() or not choice.are_heads(query, key, value, enable_gqa):
            return unusual
        return SDPA_IS_WANTED if choice.is_sdpa_wanted() else None

    def is_a_step(self) -> bool:
        """Whether it has a few queries for inference, and nothing for SDPA to broadcast or refuse."""
        query, key, value = self[:3]
        if self.dropout_p or self.is_causal or not query.dim() == key.dim() == value.dim() == 4:
            return False
        is_plain = step.may_pay(query, key, is_known) and not self.needs_gradients() and self.has_plain_scale()
        return is_plain and choice.are_heads(query, key, value, self.enable_gqa)

    def cast(self) -> "Sdpa":
        """SDPA chooses its kernel, and so its output's strides, by the tensors that autocast has made."""
        return Sdpa(to_active_dtype(self.query), to_active_dtype(self.key), to_active_dtype(self.value), *self[3:])

    def with_its_strides(self, out: Tensor) -> Tensor:
        return with_sdpa_strides(out, self.query, self.key, self.value) if self.is_fused() else out.contiguous()

    def result(self, ours: Callable[..., Tensor], stepwise: Callable[..., Tensor]) -> Tensor:
        """`ours(q, k, v)`, with all that a program may do to the result of this call. `stepwise` is SDPA's formula."""
        if self.is_fused() or not self.needs_gradients() or is_traced(self.query):
            return self.with_its_strides(ours(self.query, self.key, self.value))
        # The formula has second derivatives, and lets a program write to its inputs and its output afterwards.
        copies = [x.clone() for x in self[:3]]
        return twice_differentiable(ours(*copies), stepwise, *copies).clone(memory_format=torch.contiguous_format)


def parsed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sdpa | None:
    """None for nested tensors, and for an argument that a later torch has added."""
    if len(args) > 6 or not all(name in Sdpa._fields[len(args) :] for name in kwargs):
        return None
    call = Sdpa(*args, **kwargs)
    return None if any(x.is_nested for x in call[:3]) else call


def attention(*args: Any, **kwargs: Any) -> Tensor:
    """SDPA's result for SDPA's arguments: from our op where that can express the call and is faster."""
    out = on_our_op(args, kwargs)
    return SDPA(*args, **kwargs) if isinstance(out, str) else out


def on_our_op(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | str:
    """The result of a call of SDPA, or why SDPA itself must give it."""
    if (given := parsed(args, kwargs)) is None:
        return "it has nested tensors, or an argument that vitops does not take"
    if given.is_a_step() and (out := step.attention(*given[:4], given.is_causal, given.scale)) is not None:
        return given.with_its_strides(out.transpose(1, 2))
    if cause := (call := given.with_heads()).why_unsuited():
        return cause
    given, mask, packing = given.cast(), call.attn_mask, None
    if mask is not None:
        packing = read(mask, call.query, call.key) if is_readable(mask) else "a mask cannot be read while it is traced"
        if not isinstance(packing, Packing):
            return packing or IS_AS_FAST
        # SDPA's fused kernel would get these rows, and its gradients for them differ from its formula's.
        if packing.irregular is not None and not given.is_fused() and given.needs_gradients():
            return IS_NO_PATTERN
    elif call.is_causal and not is_known(call.key.shape[2] >= call.query.shape[2]):
        return "it is causal, with more queries than keys"

    def ours(*operands: Tensor) -> Tensor:
        query, key, value = Sdpa(*operands, given.attn_mask).with_heads()[:3]  # type: ignore[call-arg, arg-type]
        if mask is None or packing is None:
            out: Any = unmasked(query, key, value, call.is_causal, call.scale)
        else:
            out = packed(query, key, value, mask, packing, call.scale, partial(SDPA, **call.keywords()))  # type: ignore[arg-type]
        return out.transpose(1, 2).flatten(0, 4 - given.query.dim())  # type: ignore[no-any-return]

    def stepwise(*operands: Tensor) -> Tensor:
        return SDPA(*operands, *given[3:6], **given.keywords())  # type: ignore[no-any-return]

    return given.result(ours, stepwise)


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
    if if_it_pays and not choice.is_mask_worth_reading(mask, query, masks.likely_irregular(mask), softcap):
        return None
    if (packing := masks.packing_of(mask, rows, queries)) is None:
        return IS_NO_PATTERN
    # Rows that are cut out of such a query would take SDPA's fused kernel, whose gradients for them differ.
    if packing.irregular is not None and query.stride(3) != 1 and softcap is None:
        return None
    least = 0 if packing.irregular is None else int(packing.irregular.any(1).sum()) * choice.FOR_EACH_IRREGULAR_ROW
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
    if packing.irregular is not None:
        # The rows are cut apart and joined once. To index each would make the backward pass quadratic in the batch.
        by_row = (x.split(1) for x in (query, key, value, mask.expand(rows, 1, queries, -1)))
        outputs = [
            stock(row_query[:, :, irregular], row_key, row_value, row_mask[:, :, irregular])[0].transpose(0, 1)
            for row_query, row_key, row_value, row_mask, irregular in zip(*by_row, packing.irregular, strict=True)
            if irregular.any()
        ]
        out.index_copy_(0, packing.irregular.flatten().nonzero()[:, 0], torch.cat(outputs).to(out.dtype))
    return out.view(rows, queries, *out.shape[1:])


def tokens(x: Tensor, indices: Tensor | None = None) -> Tensor:
    """`[B, H, T, D]` as our ops take it, with the batch in one sequence."""
    flat = x.transpose(1, 2).flatten(0, 1)
    return flat if indices is None else flat.index_select(0, indices)


def with_sdpa_strides(out: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    wanted = sdpa_output(query, key, value)
    steps = zip(out.shape, out.stride(), wanted.stride(), strict=True)
    return out if all(is_known(size == 1) or is_known(a == b) for size, a, b in steps) else wanted.copy_(out)
