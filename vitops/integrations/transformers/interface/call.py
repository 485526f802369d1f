"""One call of the attention interface: on our ops if they can express it and are faster, and otherwise as stock."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vitops._internals.torch import hooks_of
from vitops.integrations.transformers.arguments import Arguments, is_set
from vitops.integrations.transformers.interface.masks import Packing, packing_of
from vitops.integrations.transformers.interface.stock import Stock
from vitops.integrations.transformers.parts.attention import RUNS_AS_STOCK, is_flash, is_plain_implementation
from vitops.integrations.transformers.parts.marks import UNCOVERED, checked
from vitops.integrations.transformers.tracing import Recording, is_readable
from vitops.kernels.choice import registry
from vitops.kernels.cpu import defers
from vitops.ops.attention import varlen_attention
from vitops.ops.batches import batch_attention

_INEXPRESSIBLE = ("dropout", "softcap", "s_aux", "sinks", "position_bias", "output_attentions", "block_indices")
# Below these, SDPA is done before we have made up for our time in Python. Measured on one Zen 5 core.
_FEW_QUERIES, _FEW_MULTIPLIES, _FEW_MULTIPLIES_WITH_A_MASK = 16, 1 << 21, 1 << 23
# For each row with stray queries, which costs a call of SDPA.
_FEW_MULTIPLIES_FOR_STRAYS = 1 << 23

_recording = Recording()


@dataclass(frozen=True)
class Call:
    module: Any
    query: Tensor  # [B, H, T, D], as are the key and the value
    key: Tensor
    value: Tensor
    mask: Any
    options: Arguments
    stock: Stock

    def run(self) -> tuple[Tensor, Any]:
        """The output is `[B, T, H, D]`."""
        out = self._by_our_ops()
        if isinstance(out, Tensor):
            return out, None
        if out is not None:
            self.stock.notices.give(RUNS_AS_STOCK, out)
        return self.stock.attend(self.module, (self.query, self.key, self.value), self.mask, self.options)

    def _by_our_ops(self) -> Tensor | str | None:
        """The output, or why they cannot express the call, or None where stock is faster."""
        if cause := self._why_inexpressible():
            return cause
        offsets = self.stock.offsets(self.options)
        if offsets is None and is_stock_faster(self.query, self.key, self.mask):
            return None
        q, k, v = (x.transpose(1, 2) for x in (self.query, self.key, self.value))
        scale, causal = self.options.get("scaling"), self.stock.is_causal(self.module, self.options)
        if self.mask is not None:
            return self._under_the_mask(offsets)
        if offsets is None:
            if causal and not is_flash(self.stock.name) and k.shape[1] != q.shape[1]:  # SDPA lines up the first ones
                if k.shape[1] < q.shape[1] or q.shape[1] == 1:
                    return None
                k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
            return batch_attention(q, k, v, scale=scale, causal=causal)[0]
        # Stock's flash path does not read them either.
        if not is_flash(self.stock.name) and is_readable(q) and checked(offsets[0], q.shape[:2].numel()) is None:
            return UNCOVERED
        key_offsets = None if offsets[1] is offsets[0] and k.shape[1] == q.shape[1] else offsets[1]
        out = varlen_attention(
            q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets[0], key_offsets, scale=scale, causal=causal
        )
        return out.view(*q.shape[:3], v.shape[3])

    def _why_inexpressible(self) -> str | None:
        name, options = self.stock.name, self.options
        if not is_plain_implementation(name):
            return f"the attention implementation {name!r} is not one of transformers' own"
        for option in _INEXPRESSIBLE:
            if is_set(given := options.get(option)) and (option != "dropout" or given):
                return "vitops has no attention_dropout" if option == "dropout" else f"it was given {option}"
        if name == "eager" and hooks_of(self.module) and _recording.is_inside_blocks(self.module):
            return "its weights may be wanted, and vitops never forms them"
        # Flash kernels take from these what the others take from the mask.
        if is_flash(name) or self.stock.offsets(options) is not None:
            if self.mask is None and not self.stock.masks_windows and is_set(options.get("sliding_window")):
                return "it was given sliding_window"
            if is_flash(name) and self.stock.offsets(options) is None and options.get("position_ids") is not None:
                return "its flash kernel may find segments in position_ids"
        is_batch = all(x.dim() == 4 and x.shape[0] == self.query.shape[0] for x in (self.query, self.key, self.value))
        return None if is_batch else "its q, k and v are not [batch, heads, tokens, channels]"

    def _under_the_mask(self, offsets: tuple[Tensor, Tensor] | None) -> Tensor | str | None:
        mask, (rows, _, queries, _) = self.mask, self.query.shape
        if not isinstance(mask, Tensor) or is_flash(self.stock.name):  # those kernels skip what it hides
            return None
        if not is_readable(mask):
            return "a mask cannot be read while it is traced"
        # Eager attention would add even a mask of bools to the scores.
        hides = mask.is_floating_point() or (mask.dtype == torch.bool and self.stock.name == "sdpa")
        packing = None
        if hides and not mask.requires_grad and self.query.numel() and self.key.numel():
            packing = packing_of(mask, (rows, queries, self.key.shape[2]), self.module)
        if packing is not None and offsets is not None:
            packing = self._cut_further(packing, offsets)
        if packing is None:
            return "its attention_mask is more than padding, segments and a window"
        least = len(packing.strays) * _FEW_MULTIPLIES_FOR_STRAYS
        if least and not _is_forced() and (not mask.is_cpu or self.query.numel() * self.key.shape[2] < least):
            return None
        return self._packed(packing)

    def _cut_further(self, packing: Packing, offsets: tuple[Tensor, Tensor]) -> Packing | None:
        """By offsets that the mask may know nothing of."""
        values, key_values = (each.tolist() for each in offsets)
        is_whole = packing.queries is None and packing.keys is None and values == key_values
        if is_whole and checked(offsets[0], self.query.shape[0] * self.query.shape[2]) is not None:
            ends = packing.offsets.tolist()
            if ends == packing.key_offsets.tolist() and set(ends) <= set(values):
                return replace(packing, offsets=offsets[0], key_offsets=offsets[0])
        return None

    def _packed(self, packing: Packing) -> Tensor:
        (rows, heads, queries, _), scale = self.query.shape, self.options.get("scaling")
        q = _tokens(self.query, packing.queries)
        k, v = _tokens(self.key, packing.keys), _tokens(self.value, packing.keys)
        out = varlen_attention(q, k, v, packing.offsets, packing.key_offsets, scale=scale, window=packing.window)
        if packing.queries is not None:
            out = out.new_zeros(rows * queries, *out.shape[1:]).index_copy_(0, packing.queries, out)
        out = out.view(rows, queries, *out.shape[1:])
        for row, strays in packing.strays.items():
            mask = self.mask.expand(rows, 1, queries, -1)[row, None, :, strays]
            inputs = self.query[row, None, :, strays], self.key[row, None], self.value[row, None]
            own = F.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=k.shape[1] != heads)
            out[row, strays] = own[0].transpose(0, 1)
        return out


def is_stock_faster(query: Tensor, key: Tensor, mask: Any) -> bool:
    """For a call with no offsets."""
    if _is_forced():
        return False
    has_few_queries = statically_known_true(query.shape[2] < _FEW_QUERIES)
    if not query.is_cpu:  # where SDPA, with no mask, runs the very kernels that we would
        return mask is None or has_few_queries
    least = _FEW_MULTIPLIES if mask is None else _FEW_MULTIPLIES_WITH_A_MASK
    return (
        has_few_queries or statically_known_true(query.numel() * key.shape[2] < least) or not _leads_sdpa(query.dtype)
    )


def _tokens(x: Tensor, places: Tensor | None) -> Tensor:
    flat = x.transpose(1, 2).flatten(0, 1)
    return flat if places is None else flat.index_select(0, places)


@torch.compiler.assume_constant_result
def _is_forced() -> bool:
    return registry.is_steered()


@torch.compiler.assume_constant_result
def _leads_sdpa(dtype: torch.dtype) -> bool:
    return not registry.why_unavailable(registry.find("cpu")) and defers.leads_sdpa(dtype)
