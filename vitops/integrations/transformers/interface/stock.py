"""What a call of the attention interface would have done without us."""

import copy
import sys
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.arguments import Arguments
from vitops.integrations.notices import Notices
from vitops.integrations.transformers.implementations import (
    NOT_IN_SDPA,
    attention_functions,
    is_flash,
    why_keywords_matter,
)
from vitops.integrations.transformers.interface.traits import traits_of
from vitops.integrations.transformers.marks import UNCOVERED, Segments, mark_among
from vitops.integrations.watching import is_readable

Offsets = tuple[Tensor, Tensor]  # the queries' and the keys'

_LENGTHS = ("max_length_q", "max_length_k")
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen", *_LENGTHS)


@dataclass(frozen=True)
class Stock:
    name: str  # the implementation for which the model has built its masks
    notices: Notices
    takes_offsets: bool  # If this is false, stock would ignore them, and so do we.
    config: Any = None  # the module's own config, where it has been given a view of it
    shows_weights: bool = False  # Code of the user's may see the weights, unless the call has a mark.

    def offsets(self, module: Any, query: Tensor, key: Tensor, options: Arguments, mark: Any) -> Offsets | None:
        """The offsets that apply to this call. A model hands the same keywords to all of its attention modules."""
        queries, keys = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
        if queries is None or isinstance(mark, Segments) or not (self.takes_offsets or mark is not None):
            return None
        keys = queries if keys is None else keys
        if not isinstance(queries, Tensor) or not isinstance(keys, Tensor):
            raise TypeError(f"cu_seqlens must be a tensor, got {type(queries).__name__}")
        if is_flash(self.name) or mark is not None or traits_of(module).is_packed:
            return queries, keys
        if _is_cross_attention(module) or (not self.says_causal(module, options) and _has_a_decoder(module)):
            return None
        counts = [x.shape[0] * x.shape[2] for x in (query, key)]
        if not is_readable(query):
            return (queries, keys) if counts[0] == counts[1] else None
        ends = [int(queries[-1]), int(keys[-1])]
        if ends[0] != counts[0] and self.says_causal(module, options):
            self.notices.give("cu_seq_lens_q is ignored", UNCOVERED)
        return (queries, keys) if ends == counts else None

    def top_k_mask(self, module: Any, mask: Tensor, indices: Tensor | None) -> Tensor:
        """The mask that a model which picks its keys would have built under stock's name."""
        if indices is not None and traits_of(module).compares_the_name:
            keys = mask.shape[-1]
            picked = mask.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
            picked = picked.scatter(-1, indices.long().where(indices >= 0, keys), True)[:, None, :, :keys]
            mask = mask.where(picked, torch.finfo(mask.dtype).min if mask.is_floating_point() else False)
        # For SDPA it would hold bools, with which a query that sees no key gets zeros.
        is_as_floats = self.name == "sdpa" and mask.is_floating_point()
        return mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf) if is_as_floats else mask

    @staticmethod
    def says_causal(module: Any, options: Arguments) -> bool:
        return bool(getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"])

    def is_causal(self, module: Any, options: Arguments) -> bool:
        """Whether a call with no mask is causal. The other implementations go by the mask alone."""
        return (self.name == "sdpa" or is_flash(self.name)) and self.says_causal(module, options)

    def applies_a_cap(self, module: Any) -> bool:
        """SDPA's function ignores `softcap` in transformers 5.17, and raises in 5.27. By name, eager's stands in."""
        if self.name == "eager" or (self.name == "sdpa" and self.config is None):
            return traits_of(module).eager_takes_a_cap
        return self.name != "sdpa"

    def attend(
        self, module: Any, qkv: tuple[Tensor, ...], mask: Any, options: Arguments, offsets: Offsets | None
    ) -> tuple[Tensor, Any]:
        if is_flash(self.name):
            bounds = {name: qkv[1].shape[2] for name in _LENGTHS if mark_among(options.get(name)) is not None}
            return self._call(module, qkv, mask, options | bounds)
        options = {key: value for key, value in options.items() if key not in _PACKING}
        if offsets is None:
            return self._call(module, qkv, mask, options)
        if not (mask is None or isinstance(mask, Tensor)):
            raise ValueError(f"with cu_seq_lens_q, {self.name} attention needs a dense mask")
        # Elsewhere a bias, or the weights that are returned, span the whole row.
        may_split = traits_of(module).is_packed or (self.name == "sdpa" and options.get("position_bias") is None)
        if may_split and qkv[0].shape[0] == 1 and is_readable(qkv[0]):
            return self._by_segment(module, qkv, mask, options, offsets)
        visible = _within_segments(qkv[0], qkv[1], offsets, mask is None and self.is_causal(module, options))
        if mask is None:
            mask = visible if self.name == "sdpa" else as_floats(visible, qkv[0], qkv[1], is_causal=False)
        else:
            mask = mask.where(visible, torch.finfo(mask.dtype).min) if mask.is_floating_point() else mask & visible
        return self._call(module, qkv, mask, options)

    def _by_segment(
        self, module: Any, qkv: tuple[Tensor, ...], mask: Any, options: Arguments, offsets: Offsets
    ) -> tuple[Tensor, Any]:
        pieces = [x.split(each.diff().tolist(), dim=2) for x, each in zip(qkv, (*offsets, offsets[1]), strict=True)]
        spans = zip(*(pairwise(each.tolist()) for each in offsets), strict=True)
        masks = [
            None if mask is None else mask.expand(-1, -1, qkv[0].shape[2], -1)[..., slice(*rows), slice(*columns)]
            for rows, columns in spans
        ]
        results = [self._call(module, tuple(own), part, options) for *own, part in zip(*pieces, masks, strict=True)]
        weights = [each for _, each in results]
        return torch.cat([out for out, _ in results], dim=1), None if weights[0] is None else weights

    def _call(self, module: Any, qkv: tuple[Tensor, ...], mask: Any, options: Arguments) -> tuple[Tensor, Any]:
        name = self.name
        if self.config is None and name == "sdpa" and why_keywords_matter(options, NOT_IN_SDPA):
            name, mask = "eager", as_floats(mask, qkv[0], qkv[1], self.is_causal(module, options))
        if name == "eager":
            traits = traits_of(module)
            kernel = getattr(sys.modules[traits.eager_home], traits.eager_name)
        else:
            kernel = attention_functions()[name]
        if is_flash(name):  # Those kernels look their own name up in the module's config.
            module = copy.copy(module)
            module.config = self.config
        return kernel(module, *qkv, attention_mask=mask, **options)  # type: ignore[no-any-return]


def _has_a_decoder(module: Any) -> bool:
    """Such a model hands the decoder's offsets to its encoder too."""
    return traits_of(module).is_beside_a_decoder or getattr(
        getattr(module, "config", None), "is_encoder_decoder", False
    )


def _is_cross_attention(module: Any) -> bool:
    is_in_decoder = getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True)
    return is_in_decoder or "Cross" in type(module).__name__ or getattr(module, "is_cross_attention", False)


def _within_segments(query: Tensor, key: Tensor, offsets: Offsets, is_causal: bool) -> Tensor:
    """The offsets as a mask for SDPA."""

    def segment_and_distance_to_its_end(x: Tensor, ends: Tensor) -> Tensor:
        places, ends = torch.arange(x.shape[0] * x.shape[2], device=x.device), ends.to(x.device, torch.long)
        segment = torch.searchsorted(ends, places, right=True)
        return torch.stack([segment, ends[segment.clamp(max=ends.shape[0] - 1)] - places]).view(2, x.shape[0], 1, -1)

    queries = segment_and_distance_to_its_end(query, offsets[0]).unsqueeze(-1)
    keys = segment_and_distance_to_its_end(key, offsets[1]).unsqueeze(-2)
    return (queries[0] == keys[0]) & (queries[1] <= keys[1]) if is_causal else queries[0] == keys[0]


def as_floats(mask: Tensor | None, query: Tensor, key: Tensor, is_causal: bool) -> Tensor | None:
    """SDPA's mask, as eager attention takes it."""
    if mask is None and is_causal and query.shape[2] > 1:
        mask = query.new_ones((1, 1, query.shape[2], key.shape[2]), dtype=torch.bool).tril()
    if mask is None or mask.is_floating_point():
        return mask
    return torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
