"""Attention over one packed sequence, `[T, C]` or `[1, T, C]`, which is told its segments by `cu_seqlens`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.parts.attention import (
    Attention,
    BlockCall,
    trusted,
    why_bad_offsets,
    why_kernel_differs,
)
from vitops.integrations.transformers.parts.marks import Unchecked, Vouched
from vitops.integrations.transformers.parts.tables import half_of, repeat_their_halves, turned
from vitops.integrations.transformers.tracing import is_readable
from vitops.ops.attention import varlen_attention
from vitops.ops.rotary_attention import rotary_attention

_EXPRESSIBLE = Vouched(is_expressible=True)


@dataclass(frozen=True)
class Packed(Attention):
    rotates: bool = True
    interleaved: bool = False

    def is_vouched(self, arguments: Arguments) -> bool:
        return isinstance(arguments.get("max_seqlen"), (Vouched, Unchecked))

    def is_known_expressible(self, arguments: Arguments) -> bool:
        return isinstance(mark := arguments.get("max_seqlen"), Vouched) and mark.is_expressible

    def why_inexpressible(self, module: Any, arguments: Arguments) -> str | None:
        if cause := why_kernel_differs(arguments, "attention_mask"):
            return cause
        mark, states = arguments.get("max_seqlen"), arguments["hidden_states"]
        if isinstance(mark, Vouched):
            return None
        if states.dim() != 2 and (states.dim() != 3 or states.shape[0] != 1):
            return "its input is not one sequence of [tokens, channels]"
        if cause := why_bad_offsets(arguments.get("cu_seqlens"), states.shape[-2], mark):
            return cause
        if self.rotates and not _are_tables(arguments.get("position_embeddings"), states.shape[-2], module.head_dim):
            return "position_embeddings is not a pair of [tokens, channels] tables"
        return None

    def attend(self, module: Any, states: Tensor, arguments: Arguments) -> Tensor:
        q, k, v = self.project(module, states)
        if states.dim() == 3:
            return self._attend(module, q[0], k[0], v[0], arguments).flatten(1)[None]
        return self._attend(module, q, k, v, arguments).flatten(1)

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, arguments: Arguments) -> Tensor:
        offsets = trusted(arguments["cu_seqlens"], q.shape[0], arguments.get("max_seqlen"))
        scale, interleaved = getattr(module, self.scale), self.interleaved
        if self.rotates:
            cos, sin = arguments["position_embeddings"]
            if self.is_vouched(arguments) or repeat_their_halves(cos, sin, interleaved):
                cos, sin = half_of(cos, interleaved), half_of(sin, interleaved)
                return rotary_attention(q, k, v, cos, sin, offsets, scale=scale, interleaved=interleaved)
            wide, groups = torch.promote_types(q.dtype, torch.float32), cos.shape[1] // 2 if interleaved else 1
            q, k = [turned(x.to(wide), cos, sin, groups).to(x.dtype) for x in (q, k)]
        return varlen_attention(q, k, v, offsets, scale=scale)

    def as_stock(self, arguments: Arguments) -> Arguments:
        if not isinstance(arguments.get("max_seqlen"), Vouched):
            return arguments | {"max_seqlen": None} if self.is_vouched(arguments) else arguments
        offsets = arguments["cu_seqlens"].to(arguments["hidden_states"].device)
        return arguments | {
            "max_seqlen": None,
            "cu_seqlens": offsets.unique_consecutive() if is_readable(offsets) else offsets,
        }

    def block_call(self, block: Any, states: Tensor, arguments: Arguments, *, is_all_stock: bool) -> BlockCall | None:
        offsets, mark = arguments["cu_seqlens"], arguments.get("max_seqlen")
        if not isinstance(mark, Vouched) and not is_readable(offsets):
            return None
        # The block needs no other keyword, and each would add guards.
        keywords: Arguments = {"cu_seqlens": trusted(offsets, states.shape[-2], mark), "max_seqlen": _EXPRESSIBLE}
        if "attention_mask" in arguments and not self.rotates:  # such blocks have no default for it
            keywords["attention_mask"] = None
        if self.rotates:
            cos, sin = arguments["position_embeddings"]
            if not self.is_vouched(arguments) and not repeat_their_halves(cos, sin, self.interleaved):
                return None
            keywords["position_embeddings"] = cos, sin
        return BlockCall(states.contiguous(), keywords)

    def growing(self, states: Tensor, arguments: Arguments) -> list[tuple[Tensor, int]]:
        given = arguments.get("cu_seqlens"), *(arguments.get("position_embeddings") or ())
        return [(states, states.dim() - 2), *[(x, 0) for x in given if isinstance(x, Tensor)]]


def _are_tables(tables: Any, tokens: int, head_size: int) -> bool:
    if not isinstance(tables, (tuple, list)) or len(tables) != 2:  # Dynamo in torch 2.9 cannot trace a union
        return False
    cos, sin = tables
    if cos.dim() != 2 or cos.shape != sin.shape or cos.dtype != sin.dtype:
        return False
    return cos.shape[0] == tokens and cos.shape[1] % 2 == 0 and cos.shape[1] <= head_size
