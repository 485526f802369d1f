"""One call of the attention interface: on our ops if they can express it and are faster, and otherwise as stock."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.arguments import Arguments, is_set
from vitops.integrations.attention import call, capped, choice, graph, step
from vitops.integrations.attention.masks import Packing
from vitops.integrations.attention.segments import segment_attention
from vitops.integrations.records import note_attention
from vitops.integrations.transformers import implementations
from vitops.integrations.transformers.implementations import NO_WEIGHTS, RUNS_AS_STOCK, is_flash
from vitops.integrations.transformers.interface.stock import Offsets, Stock, as_floats
from vitops.integrations.transformers.interface.traits import traits_of
from vitops.integrations.transformers.marks import UNCOVERED, Segments, checked, mark_among
from vitops.integrations.watching import is_compiled, is_readable
from vitops.kernels.cpu.abi import FEW_TOKENS
from vitops.ops.batches import batch_attention

_MORE_THAN_A_STEP = frozenset(
    {*implementations.NOT_IN_OUR_OPS, "softcap", "output_attentions", "cu_seq_lens_q", "max_seqlen", "max_length_q"}
)


def attend(
    stock: Stock,
    module: Any,
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Any,
    options: Arguments,
    why_stock: str | None = None,
) -> tuple[Tensor, Any]:
    """q, k and v are `[B, H, T, D]`. It returns the output, `[B, T, H, D]`, and the weights if stock has run."""
    # Under any name but SDPA's, the model leaves these out of its mask.
    if stock.config is None and options.get("block_indices") is not None:
        kind = type(module).__name__
        raise NotImplementedError(f'vitops cannot select blocks of keys for {kind}: use attn_implementation="sdpa"')
    mark = mark_among(mask, options.get("max_seqlen"), options.get("max_length_q"))
    if isinstance(mark, Segments):
        mask = mark.mask
    elif isinstance(mask, Tensor) and traits_of(module).builds_top_k_masks:
        mask = stock.top_k_mask(module, mask, options.get("indices"))
    one = _Call(stock, module, *qkv, mask, options, mark, stock.offsets(module, qkv[0], qkv[1], options, mark))
    may_be_seen = stock.name == "eager" and (
        traits_of(module).collects_weights
        or (stock.shows_weights and mark is None)
        or implementations.are_weights_wanted(module, "eager")
    )
    cause = NO_WEIGHTS if may_be_seen or is_set(options.get("output_attentions")) else why_stock
    return one.as_stock(cause) if cause else one.run()


def attend_step(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Arguments) -> Tensor | None:
    """The output of SDPA's function for a few queries, in the fewest steps. None for any other call."""
    if torch.compiler.is_compiling() or query.shape[-2] > FEW_TOKENS or options.get("dropout"):
        return None
    if not _MORE_THAN_A_STEP.isdisjoint(options) and implementations.why_keywords_matter(options, _MORE_THAN_A_STEP):
        return None
    if mask is not None and traits_of(module).builds_top_k_masks:
        return None
    is_causal = mask is None and query.shape[-2] > 1 and Stock.says_causal(module, options)
    return step.attention(query, key, value, mask, is_causal, options.get("scaling"))


def _is_a_cap(value: Any) -> bool:
    """Eager attention would also take a tensor that learns, or a negative number, and would divide by 0."""
    return isinstance(value, (int, float)) and 1e-30 <= value <= 1e30


@dataclass(frozen=True)
class _Call:
    stock: Stock
    module: Any
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: Arguments
    mark: Any
    offsets: Offsets | None

    @property
    def softcap(self) -> Any:
        return self.options.get("softcap")

    def run(self) -> tuple[Tensor, Any]:
        out = self._why_inexpressible() or self._by_our_ops()
        return (out, None) if isinstance(out, Tensor) else self.as_stock(out)

    def as_stock(self, cause: str | None) -> tuple[Tensor, Any]:
        note_attention(self.module, cause or call.IS_AS_FAST)
        if cause:
            self.stock.notices.give(RUNS_AS_STOCK, cause)
        return self.stock.attend(self.module, (self.query, self.key, self.value), self.mask, self.options, self.offsets)

    def _why_inexpressible(self) -> str | None:
        name, options = self.stock.name, self.options
        if self.stock.config is None and (cause := implementations.why_foreign(name)):
            return cause
        if options.get("dropout"):
            return call.NO_DROPOUT
        unknown: tuple[str, ...] = implementations.NOT_IN_OUR_OPS
        if self.softcap is not None and not (_is_a_cap(self.softcap) and self.stock.applies_a_cap(self.module)):
            return "it was given softcap"
        # A flash kernel takes from these keywords what the others take from the mask.
        if self.mask is None and (is_flash(name) or (self.offsets is not None and self.stock.config is not None)):
            unknown = *unknown, "sliding_window", "indices"
        if cause := implementations.why_keywords_matter(options, unknown):
            return cause
        if is_flash(name) and self.offsets is None and self.mark is None and is_set(options.get("position_ids")):
            return "its flash kernel may find segments in position_ids"
        if isinstance(self.mark, Segments) and self.stock.says_causal(self.module, options):
            return "is_causal is set"
        is_batch = all(x.dim() == 4 and x.shape[0] == self.query.shape[0] for x in (self.query, self.key, self.value))
        return None if is_batch else "its q, k and v are not [batch, heads, tokens, channels]"

    def _by_our_ops(self) -> Tensor | str | None:
        """The output, or why they cannot express the call, or None where stock is faster."""
        query, key, value, scale = self.query, self.key, self.value, self.options.get("scaling")
        if isinstance(self.mark, Segments):
            return self._over_segments(self.mark.after_a_move(), causal=False)
        if self.offsets is None and (self._is_stock_faster() or choice.is_sdpa_wanted()):
            return None
        if self.mask is not None:
            return self._under_the_mask()
        causal = self.stock.is_causal(self.module, self.options)
        if self.offsets is not None:
            segments = self._checked(*self.offsets)
            return UNCOVERED if segments is None else self._over_segments(segments, causal=causal)
        if is_flash(self.stock.name):  # It lines up the last query with the last key, as our op does.
            q, k, v = (x.transpose(1, 2) for x in (query, key, value))
            return batch_attention(q, k, v, scale=scale, causal=causal, softcap=self.softcap)[0]
        return call.unmasked(query, key, value, causal and query.shape[2] > 1, scale, self.softcap)

    def _is_stock_faster(self) -> bool:
        least = choice.UNMASKED if self.mask is None else choice.PADDED
        if self.softcap is None or self.stock.name not in ("eager", "sdpa"):  # The others cap in a fused kernel.
            return choice.is_sdpa_faster(self.query, self.key, least)
        return choice.is_stock_faster(self.query, self.key, least, self.softcap)

    def _checked(self, offsets: Tensor, key_offsets: Tensor) -> Segments | None:
        is_shared = key_offsets is offsets and self.key.shape[2] == self.query.shape[2]
        if is_flash(self.stock.name) and self.mark is None:  # Stock's flash path does not read them either.
            return Segments(offsets, None, None if is_shared else key_offsets)
        trusted = checked(offsets, self.query.shape[0] * self.query.shape[2], self.mark)
        return None if trusted is None else Segments(trusted, None, None if is_shared else key_offsets)

    def _over_segments(self, segments: Segments, *, causal: bool) -> Tensor:
        order, scale = segments.key_order, self.options.get("scaling")
        q, k, v = call.tokens(self.query), call.tokens(self.key, order), call.tokens(self.value, order)
        offsets, batch = (segments.offsets, segments.key_offsets), self.query.shape[0]
        out = segment_attention(q, k, v, *offsets, scale, causal, self.softcap, batch)
        if segments.kept is not None:
            out = torch.where(segments.kept, out, 0)
        return out.view(self.query.shape[0], self.query.shape[2], *out.shape[1:])

    def _under_the_mask(self) -> Tensor | str | None:
        query, key, value, mask, scale = self.query, self.key, self.value, self.mask, self.options.get("scaling")
        if not isinstance(mask, Tensor) or is_flash(self.stock.name):  # Those kernels skip what it hides.
            return None
        # Eager attention would add even a mask of bools to the scores.
        hides = self.stock.name == "sdpa" or mask.is_floating_point()
        if not (hides and mask.dim() == 4 and choice.may_be_packed(mask, query, key) and query.numel() and key.numel()):
            return call.IS_NO_PATTERN
        if self.softcap is not None:  # Stock is then eager, under which a query that sees no key gets equal weights.
            mask = as_floats(mask, query, key, is_causal=False)
        if not is_readable(mask):
            if is_compiled() and self.softcap is not None and self.offsets is None:
                return capped.in_graph(query, key, value, mask, scale, self.softcap)
            if is_compiled() and self.stock.name == "sdpa" and self.offsets is None:
                is_grouped = bool(query.shape[1] != key.shape[1])
                return graph.in_graph(query, key, value, mask, scale=scale, enable_gqa=is_grouped).transpose(1, 2)
            return "a mask cannot be read while it is traced"
        packing = call.read(mask, query, key, if_it_pays=self.offsets is None, softcap=self.softcap)
        if isinstance(packing, Packing) and self.offsets is not None:
            packing = self._cut_further(packing, *self.offsets)
        if not isinstance(packing, Packing):
            return packing
        return call.packed(query, key, value, mask, packing, scale, self._irregular_rows, self.softcap)

    def _cut_further(self, packing: Packing, offsets: Tensor, key_offsets: Tensor) -> Packing | str:
        """Apply offsets that the mask may know nothing of."""
        values, ends = offsets.tolist(), packing.offsets.tolist()
        is_whole = packing.queries is None and packing.keys is None and ends == packing.key_offsets.tolist()
        trusted = checked(offsets, self.query.shape[0] * self.query.shape[2])
        if is_whole and trusted is not None and values == key_offsets.tolist() and set(ends) <= set(values):
            return packing._replace(offsets=trusted, key_offsets=trusted)
        return "its attention_mask and its offsets cut the tokens in different ways"

    def _irregular_rows(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        return self.stock.attend(self.module, (query, key, value), mask, self.options, None)[0].transpose(1, 2)
