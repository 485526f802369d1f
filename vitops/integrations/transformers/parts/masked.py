"""Attention over a batch of tiles, `[B, N, C]`, which is told of their padding by a mask, or of segments by offsets.

A padded token is no key, but it is still a query: the layers after the tower read its output.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops._internals.transformers import attention_implementation
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.parts.attention import (
    Attention,
    BlockCall,
    is_flash,
    trusted,
    why_bad_offsets,
    why_kernel_differs,
)
from vitops.integrations.transformers.parts.marks import Unchecked
from vitops.integrations.transformers.parts.tables import turned
from vitops.integrations.transformers.tracing import is_readable
from vitops.kernels.known_offsets import known, known_offsets
from vitops.ops.attention import varlen_attention

_FLASH_OFFSETS = "cu_seq_lens_q"


class Segments(NamedTuple):
    """Passed as the mask or as `max_seqlen`, where only library code can see it."""

    offsets: Tensor  # of the tiles
    key_order: Tensor | None = None  # the real tokens, and then the padding; None if there is none
    key_offsets: Tensor | None = None
    kept: Tensor | None = None  # [T, 1, 1]: flash kernels give zeros for the other queries
    mask: Tensor | None = None  # stock's


def real_tokens(mask: Tensor) -> Tensor:
    """`[B, N]`, from any form of a mask of padding: `[B, N]` for flash, else `[B, 1, N, N]` of bools or of terms."""
    row = mask if mask.dim() == 2 else mask[:, 0, 0]
    return row == 0 if row.is_floating_point() else row.bool()


def is_padding(module: Any, mask: Any, states: Tensor) -> bool:
    """Whether `mask` is known to do no more than hide some keys from all of a tile's queries."""
    if mask is None:
        return True
    if not isinstance(mask, Tensor) or not is_readable(mask):
        return False
    tiles, tokens, _ = states.shape
    implementation = attention_implementation(module.config)
    if is_flash(implementation):
        return mask.shape == (tiles, tokens) and not mask.is_floating_point()
    if mask.shape not in ((tiles, 1, tokens, tokens), (tiles, 1, 1, tokens)) or mask.requires_grad:
        return False
    real = real_tokens(mask)[:, None, None]
    if mask.dtype == torch.bool and implementation != "eager":  # which would add it to the scores
        return torch.equal(mask, real.expand_as(mask))
    if not mask.is_floating_point():
        return False
    # Terms that hide every key leave a tile's weights equal, where we would give zeros.
    return bool(torch.where(real, mask == 0, mask <= torch.finfo(mask.dtype).min).all() & real.any(-1).all())


def segments_of(module: Any, mask: Tensor | None, states: Tensor, *, may_read: bool) -> Segments:
    tiles, tokens, _ = states.shape
    if may_read:
        offsets = known_offsets([tile * tokens for tile in range(tiles + 1)], states.device)
    else:
        offsets = torch.arange(tiles + 1, dtype=torch.int32, device=states.device) * tokens
    if mask is None:
        return Segments(offsets)
    # To flatten a slice of the mask would have a trace assume more than one tile.
    real = mask.new_empty((tiles, tokens), dtype=torch.bool).copy_(real_tokens(mask))
    index, earlier = torch.arange(tiles * tokens, device=real.device), real.flatten().long().cumsum(0)
    places = torch.where(real.flatten(), earlier - 1, index - earlier + real.sum())
    key_order = torch.zeros_like(index).scatter(0, places, index)
    key_offsets = F.pad(real.long().sum(1).cumsum(0), (1, 0)).int()
    if may_read:
        key_offsets = known_offsets(key_offsets.tolist(), states.device)
    kept = real.view(-1, 1, 1) if is_flash(attention_implementation(module.config)) else None
    return Segments(offsets, key_order, key_offsets, kept, mask)


def in_full(module: Any, segments: Segments, states: Tensor) -> Segments:
    """Tiles with no padding in the same form as the others, so that one graph serves both."""
    if segments.key_order is not None:
        return segments
    count, found = states.shape[0] * states.shape[1], known(segments.offsets)
    kept = (
        states.new_ones((count, 1, 1), dtype=torch.bool) if is_flash(attention_implementation(module.config)) else None
    )
    # Another tensor, or Dynamo would note that the two are one. The op sees that their values are.
    key_offsets = known_offsets(found.values, states.device) if found else segments.offsets.clone()
    return Segments(segments.offsets, torch.arange(count, device=states.device), key_offsets, kept)


@dataclass(frozen=True)
class Masked(Attention):
    rotary_axes: int = 0  # each turns a run of channels of its own
    passes_keywords: bool = False  # on to its kernel
    offsets: str | None = None  # the keyword, if it may be given some in place of a mask

    def is_vouched(self, arguments: Arguments) -> bool:
        return _marked(arguments) is not None or isinstance(arguments.get("max_seqlen"), Unchecked)

    def why_inexpressible(self, module: Any, arguments: Arguments) -> str | None:
        states, mask = arguments["hidden_states"], arguments.get("attention_mask")
        if module.is_causal:
            return "is_causal is set"
        if states.dim() != 3:
            return "its input is not [tiles, tokens, channels]"
        foreign = () if self.offsets == _FLASH_OFFSETS else (_FLASH_OFFSETS,)
        if self.passes_keywords and (cause := why_kernel_differs(arguments, *foreign)):
            return cause
        if self.rotary_axes and not self._has_tables(module, states, arguments):
            return "position_embeddings is not a pair of tables with a row for each token"
        if _marked(arguments) is not None:
            return None
        if (offsets := self._given_offsets(module, arguments)) is None:
            return None if is_padding(module, mask, states) else "its attention_mask may do more than hide padding"
        if mask is not None or states.shape[0] != 1:
            return "it was given offsets together with a mask or a batch"
        return why_bad_offsets(offsets, states.shape[1], arguments.get("max_seqlen"))

    def attend(self, module: Any, states: Tensor, arguments: Arguments) -> Tensor:
        segments = self._segments(module, states, arguments)
        q, k, v = [x.flatten(0, 1) for x in self.project(module, states)]
        if self.rotary_axes:
            cos, sin = [x.flatten(0, -2) for x in arguments["position_embeddings"]]
            q, k = turned(q, cos, sin, self.rotary_axes), turned(k, cos, sin, self.rotary_axes)
        if segments.key_order is not None:
            k, v = k.index_select(0, segments.key_order), v.index_select(0, segments.key_order)
        out = varlen_attention(q, k, v, segments.offsets, segments.key_offsets, scale=getattr(module, self.scale))
        if segments.kept is not None:
            out = torch.where(segments.kept, out, 0)
        return out.view(states.shape[0], states.shape[1], out.shape[1] * out.shape[2])

    def as_stock(self, arguments: Arguments) -> Arguments:
        if isinstance(mask := arguments.get("attention_mask"), Segments):
            return arguments | {"attention_mask": mask.mask}
        is_marked = self.is_vouched(arguments)
        return {name: value for name, value in arguments.items() if name != "max_seqlen" or not is_marked}

    def block_call(self, block: Any, states: Tensor, arguments: Arguments, *, is_all_stock: bool) -> BlockCall | None:
        module = getattr(block, self.name)
        segments = in_full(module, self._segments(module, states, arguments), states)
        keywords: Arguments = {"attention_mask": segments._replace(mask=None)}
        # A batch of one would compile apart from a larger one, so all the tiles go as one row, if no layer can tell.
        if is_all_stock or all(map(inspection.treats_tokens_alike, block.modules())):
            states = states.contiguous().view(1, -1, states.shape[2])
        if self.rotary_axes:
            keywords["position_embeddings"] = tuple(x.flatten(0, -2) for x in arguments["position_embeddings"])
        return BlockCall(states, keywords)

    def growing(self, states: Tensor, arguments: Arguments) -> list[tuple[Tensor, int]]:
        given = *(_marked(arguments) or ()), *(arguments.get("position_embeddings") or ())
        return [(states, 0), (states, 1), *[(x, 0) for x in given if x is not None]]

    def _has_tables(self, module: Any, states: Tensor, arguments: Arguments) -> bool:
        tables, positions = arguments.get("position_embeddings"), arguments.get("position_ids")
        if self.rotary_axes > 1 and positions is not None and positions.shape[-1] != self.rotary_axes:
            return False
        batched, flat = (*states.shape[:2], module.head_dim), (states.shape[0] * states.shape[1], module.head_dim)
        return tables is not None and all(tuple(x.shape) == (flat if x.dim() == 2 else batched) for x in tables)

    def _given_offsets(self, module: Any, arguments: Arguments) -> Any:
        is_read = self.offsets != _FLASH_OFFSETS or is_flash(attention_implementation(module.config))
        return arguments.get(self.offsets) if self.offsets and (is_read or self.is_vouched(arguments)) else None

    def _segments(self, module: Any, states: Tensor, arguments: Arguments) -> Segments:
        if (segments := _marked(arguments)) is not None:
            return segments
        if (offsets := self._given_offsets(module, arguments)) is not None:
            return Segments(trusted(offsets, states.shape[1], arguments.get("max_seqlen")))
        return segments_of(module, arguments.get("attention_mask"), states, may_read=is_readable(states))


def _marked(arguments: Arguments) -> Segments | None:
    for name in ("attention_mask", "max_seqlen"):
        if isinstance(arguments.get(name), Segments):
            return arguments[name]  # type: ignore[no-any-return]
    return None
