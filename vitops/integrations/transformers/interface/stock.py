"""What a call of the attention interface would have done without us."""

import copy
import inspect
import sys
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.transformers.arguments import Arguments, is_set
from vitops.integrations.transformers.inspection import attention_functions
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.parts.attention import is_flash
from vitops.integrations.transformers.tracing import is_readable

_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
NOT_IN_SDPA = ("softcap", "s_aux", "sinks")


@dataclass(frozen=True)
class Stock:
    name: str  # of the implementation, whose masks the call has
    notices: Notices
    takes_offsets: bool = True  # if false it would ignore them, and so do we
    config: Any = None  # the module's own, where it has been given another

    @property
    def masks_windows(self) -> bool:
        return self.config is None

    def offsets(self, options: Arguments) -> tuple[Tensor, Tensor] | None:
        queries, keys = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
        return (queries, queries if keys is None else keys) if self.takes_offsets and queries is not None else None

    def is_causal(self, module: Any, options: Arguments) -> bool:
        """Of a call with no mask."""
        if self.name != "sdpa" and not is_flash(self.name):
            return False
        return bool(getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"])

    def attend(self, module: Any, qkv: tuple[Tensor, ...], mask: Any, options: Arguments) -> tuple[Tensor, Any]:
        offsets = self.offsets(options)
        if offsets is None or "flash" in self.name:
            return self._call(module, qkv, mask, options)
        if not (mask is None or isinstance(mask, Tensor)):
            raise ValueError(f"with cu_seq_lens_q, {self.name} attention needs a dense mask")
        options = {key: value for key, value in options.items() if key not in _PACKING}
        if qkv[0].shape[0] != 1 or not is_readable(qkv[0]):
            visible = _within_segments(qkv[0], qkv[1], offsets, mask is None and self.is_causal(module, options))
            if mask is None:
                mask = visible if self.name == "sdpa" else _as_terms(visible, qkv[0], qkv[1], is_causal=False)
            else:
                mask = mask.where(visible, torch.finfo(mask.dtype).min) if mask.is_floating_point() else mask & visible
            return self._call(module, qkv, mask, options)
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
        if self.config is None and name == "sdpa" and any(is_set(options.get(each)) for each in NOT_IN_SDPA):
            name, mask = "eager", _as_terms(mask, qkv[0], qkv[1], self.is_causal(module, options))
        kernel = _eager_attention(type(module)) if name == "eager" else attention_functions()[name]
        if "flash" in name:  # those kernels look their own name up in the module's config
            module = copy.copy(module)
            module.config = self.config
        return kernel(module, *qkv, attention_mask=mask, **options)  # type: ignore[no-any-return]


def forwards(kind: type) -> list[Any]:
    return [inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base)]


@torch.compiler.assume_constant_result
def is_packed(kind: Any) -> bool:
    return any("cu_seqlens" in inspect.signature(each).parameters for each in forwards(kind))


def _within_segments(query: Tensor, key: Tensor, offsets: tuple[Tensor, Tensor], is_causal: bool) -> Tensor:
    """The offsets as SDPA's mask, for where the batch cannot be cut at them."""

    def segment_and_distance_to_its_end(x: Tensor, ends: Tensor) -> Tensor:
        places, ends = torch.arange(x.shape[0] * x.shape[2], device=x.device), ends.to(x.device, torch.long)
        segment = torch.searchsorted(ends, places, right=True)
        return torch.stack([segment, ends[segment.clamp(max=ends.shape[0] - 1)] - places]).view(2, x.shape[0], 1, -1)

    queries = segment_and_distance_to_its_end(query, offsets[0]).unsqueeze(-1)
    keys = segment_and_distance_to_its_end(key, offsets[1]).unsqueeze(-2)
    return (queries[0] == keys[0]) & (queries[1] <= keys[1]) if is_causal else queries[0] == keys[0]


def _eager_attention(kind: type) -> Any:
    return getattr(sys.modules[_home_of(kind)], "eager_attention_forward", None) or attention_functions()["sdpa"]


@torch.compiler.assume_constant_result
def _home_of(kind: Any) -> str:
    homes = [each.__module__ for each in forwards(kind)]
    return next((home for home in homes if hasattr(sys.modules.get(home), "eager_attention_forward")), __name__)


def _as_terms(mask: Tensor | None, query: Tensor, key: Tensor, is_causal: bool) -> Tensor | None:
    """SDPA's mask, as eager attention takes it."""
    if mask is None and is_causal and query.shape[2] > 1:
        mask = query.new_ones((1, 1, query.shape[2], key.shape[2]), dtype=torch.bool).tril()
    if mask is None or mask.is_floating_point():
        return mask
    return torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
