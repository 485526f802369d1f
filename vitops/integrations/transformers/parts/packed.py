"""Attention over one packed sequence, `[T, C]`, which is told its segments by `cu_seqlens`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.integrations.transformers.arguments import Arguments, is_set
from vitops.integrations.transformers.parts.attention import Attention, BlockCall
from vitops.integrations.transformers.tracing import is_readable
from vitops.kernels.known_offsets import known_offsets
from vitops.ops.attention import varlen_attention
from vitops.ops.rotary_attention import rotary_attention

# Stock hands these on to its kernel, where each has an effect or raises. It ignores any other keyword.
KERNEL_KEYWORDS = (
    *("attention_mask", "is_causal", "scaling", "dropout"),
    *("position_bias", "softcap", "sliding_window", "s_aux"),
)
_UNCOVERED = "cu_seqlens does not run from 0 to the count of tokens"


class Vouched(NamedTuple):
    """Passed as `max_seqlen`, which every tower hands to its attention unread, where only library code can see it.

    It says that the offsets cover every token, and that each table is one half, repeated. To check that
    would take a read of the values, which a tracer cannot make and a GPU must wait for.
    """

    is_expressible: bool = False  # a compiled block has found that out, so its graph needs no guards on it


_EXPRESSIBLE = Vouched(is_expressible=True)


@dataclass(frozen=True)
class Packed(Attention):
    rotates: bool = True

    def is_vouched(self, arguments: Arguments) -> bool:
        return isinstance(arguments.get("max_seqlen"), Vouched)

    def is_known_expressible(self, arguments: Arguments) -> bool:
        return self.is_vouched(arguments) and arguments["max_seqlen"].is_expressible

    def why_inexpressible(self, module: Any, arguments: Arguments) -> str | None:
        for name in KERNEL_KEYWORDS:
            if name in arguments and is_set(arguments[name]):
                return f"it was given {name}"
        if self.is_vouched(arguments):
            return None
        offsets: Any = arguments.get("cu_seqlens")
        states, tables = arguments["hidden_states"], arguments.get("position_embeddings")
        if not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.dtype not in (torch.int32, torch.int64):
            return "cu_seqlens is not a vector of int32 or int64"
        if states.dim() < 2 or (is_readable(offsets) and not covers(offsets, states.shape[-2])):
            return _UNCOVERED
        if self.rotates and not _are_tables(tables, states.shape[-2], module.head_dim):
            return "position_embeddings is not a pair of [tokens, channels] tables"
        return None

    def attend(self, module: Any, states: Tensor, arguments: Arguments) -> Tensor:
        q, k, v = self.project(module, states)
        offsets, scale, is_vouched = arguments["cu_seqlens"], getattr(module, self.scale), self.is_vouched(arguments)
        if not is_vouched and not is_readable(offsets):
            assert_on_device(offsets[-1] == q.shape[0], _UNCOVERED)
        elif not is_vouched:
            offsets = _known_copy(offsets)
        if self.rotates:
            cos, sin = arguments["position_embeddings"]
            if is_vouched or _repeat_their_halves(cos, sin):
                half = cos.shape[1] // 2
                return rotary_attention(q, k, v, cos[:, :half], sin[:, :half], offsets, scale=scale).flatten(1)
            q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        return varlen_attention(q, k, v, offsets, scale=scale).flatten(1)

    def as_stock(self, arguments: Arguments) -> Arguments:
        if not self.is_vouched(arguments):
            return arguments
        offsets = arguments["cu_seqlens"].to(arguments["hidden_states"].device)
        return arguments | {
            "max_seqlen": None,
            "cu_seqlens": offsets.unique_consecutive() if is_readable(offsets) else offsets,
        }

    def block_call(self, block: Any, states: Tensor, arguments: Arguments, *, is_all_stock: bool) -> BlockCall | None:
        # The block needs no other keyword, and each would add guards.
        keywords = {"cu_seqlens": arguments["cu_seqlens"], "max_seqlen": _EXPRESSIBLE}
        if self.rotates:
            keywords["position_embeddings"] = tuple(arguments["position_embeddings"])
        if not self.is_vouched(arguments):
            tables = keywords.get("position_embeddings")
            if not is_readable(keywords["cu_seqlens"]) or (tables and not _repeat_their_halves(*tables)):
                return None
            keywords["cu_seqlens"] = _known_copy(keywords["cu_seqlens"])
        return BlockCall(states, keywords)

    def growing(self, states: Tensor, arguments: Arguments) -> list[tuple[Tensor, int]]:
        given = arguments.get("cu_seqlens"), *(arguments.get("position_embeddings") or ())
        return [(states, states.dim() - 2), *[(x, 0) for x in given if isinstance(x, Tensor)]]


def covers(offsets: Tensor, tokens: int) -> bool:
    values = offsets.tolist()
    return len(values) > 1 and values[0] == 0 and values[-1] == tokens and values == sorted(values)


def _known_copy(offsets: Tensor) -> Tensor:
    """Of offsets that cover the tokens, for kernels to trust. A user's code may still write to the original."""
    return known_offsets(offsets.tolist(), offsets.device)


def _are_tables(tables: Any, tokens: int, head_size: int) -> bool:
    if not isinstance(tables, (tuple, list)) or len(tables) != 2:  # Dynamo in torch 2.9 cannot trace a union
        return False
    cos, sin = tables
    if cos.dim() != 2 or cos.shape != sin.shape or cos.dtype != sin.dtype:
        return False
    return cos.shape[0] == tokens and cos.shape[1] % 2 == 0 and cos.shape[1] <= head_size


def _repeat_their_halves(cos: Tensor, sin: Tensor) -> bool:
    """Tables that learn are left whole, since each half has a gradient of its own."""
    if not is_readable(cos) or cos.requires_grad or sin.requires_grad:
        return False
    return torch.equal(*torch.stack([cos, sin]).chunk(2, dim=-1))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """For tables whose halves may differ, which the rotary ops do not take."""
    half, wide = cos.shape[1] // 2, x.to(torch.promote_types(x.dtype, torch.float32))
    first, second, cos, sin = wide[..., :half], wide[..., half : 2 * half], cos.unsqueeze(1), sin.unsqueeze(1)
    turned = first * cos[..., :half] - second * sin[..., :half], second * cos[..., half:] + first * sin[..., half:]
    return torch.cat([*turned, wide[..., 2 * half :]], dim=-1).to(x.dtype)
