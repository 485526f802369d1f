"""The attention module of a family. Its own `forward` reaches our ops through the attention interface.

Where the row says how the module is built, rotary and attention run as one op instead.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from vitops.integrations.arguments import Arguments, bind
from vitops.integrations.attention.call import NO_DROPOUT
from vitops.integrations.attention.choice import has_fused_kernel
from vitops.integrations.notices import Notices
from vitops.integrations.records import note_attention
from vitops.integrations.rewrites import Rewrite
from vitops.integrations.transformers import implementations
from vitops.integrations.transformers.marks import UNCOVERED, Trusted, checked, mark_among
from vitops.integrations.watching import is_readable

PLAIN = Trusted(is_plain=True)
RUNS_ITS_OWN_CODE = "an attention module runs its own code"


@dataclass(frozen=True)
class Rotating:
    """Where a packed attention module with rotary embeddings keeps its layers."""

    projections: tuple[str, ...] = ("qkv",)  # This is one packed layer, or one each for q, k and v.
    output: str = "proj"
    norms: tuple[str, ...] = ()  # for q and k
    interleaved: bool = False


@dataclass(frozen=True)
class Attention:
    """How a family's attention is called. By default it takes one sequence with `cu_seqlens`."""

    name: str = "attn"  # its name in the block
    rotating: Rotating | None = None
    returns_weights: bool = False
    is_batched: bool = False  # It takes `[B, N, C]` and a mask of the padding.
    passes_keywords: bool = True  # It hands its other keywords on to the attention function.
    offsets: str = ""  # A batched one may be given offsets under this keyword, in place of a mask.

    def why_not_plain(self, module: Any, arguments: Arguments) -> str | None:
        """What would make this call more than attention within segments. A block's or a tower's arguments will do."""
        dropout = module.attention_dropout if hasattr(module, "attention_dropout") else getattr(module, "dropout", 0.0)
        if dropout and module.training:  # In this order, `train()` compiles nothing anew.
            return NO_DROPOUT
        if self.is_batched and module.is_causal:
            return "is_causal is set"
        if cause := implementations.why_foreign(implementations.implementation_of(module.config)):
            return cause
        own = ("attention_mask", self.offsets) if self.is_batched else ()
        return implementations.why_keywords_matter(arguments, but=own) if self.passes_keywords else None

    def packed_arguments(self, module: Any, states: Tensor, arguments: Arguments) -> Arguments | str:
        """All that a plain call needs, checked and marked so. Otherwise it is the reason why the call is not plain."""
        if cause := self.why_not_plain(module, arguments):
            return cause
        mark, offsets = mark_among(arguments.get("max_seqlen")), arguments.get("cu_seqlens")
        tables = {"position_embeddings": arguments.get("position_embeddings")} if self.rotating else {}
        if isinstance(mark, Trusted):
            offsets = checked(cast(Tensor, offsets), states.shape[-2], mark)
        else:
            if states.dim() != 2 and (states.dim() != 3 or states.shape[0] != 1):
                return "its input is not one sequence of [tokens, channels]"
            if not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.is_floating_point():
                return "cu_seqlens is not a vector of integers"
            if (offsets := checked(offsets, states.shape[-2], mark)) is None:
                return UNCOVERED
            if self.rotating and not _are_plain_tables(
                tables["position_embeddings"], states, module, self.rotating, mark
            ):
                return "its rotary tables are not each one half, repeated"
        return {"cu_seqlens": offsets, "max_seqlen": PLAIN, **tables}


@dataclass(eq=False)
class Patched:
    """What a patched attention module is given. A tower's modules share one, or they could not share a graph."""

    attention: Attention
    names: tuple[str, ...]  # its positional parameters
    notices: Notices
    rewrite: Rewrite


def forward(module: Any, patched: Patched, /, *args: Any, **kwargs: Any) -> Any:
    attention, arguments = patched.attention, bind(patched.names, args, kwargs)
    note_attention(module, cause := patched.rewrite.why_not(module))
    if cause:
        patched.notices.give(RUNS_ITS_OWN_CODE, cause)
    if arguments is None or (cause and patched.rewrite.why_changed(module)):
        return type(module).forward(module, *args, **kwargs)
    states, mark = arguments[patched.names[0]], mark_among(arguments.get("max_seqlen"))
    # Where our op would only call SDPA, the module's own rotary does less work, and a compiler can fuse it.
    may_fuse = attention.rotating and has_fused_kernel(states, but="sdpa")
    may_fuse = may_fuse and not cause and not patched.notices.must_store_stock()
    if may_fuse and isinstance(mark, Trusted) and mark.is_plain:
        for table in arguments["position_embeddings"]:
            guard_scalar(table.shape[1])  # As a symbol, the width would cost a dozen guards in every call.
        return _fused(module, attention, states, arguments)
    name = implementations.implementation_of(module.config)
    may_show_weights = attention.returns_weights and (
        implementations.are_weights_wanted(module, name) or (name == "eager" and mark is None)
    )
    if may_fuse and not may_show_weights:
        plain = attention.packed_arguments(module, states, arguments)
        if not isinstance(plain, str):
            return _fused(module, attention, states, plain)
    if "max_seqlen" in patched.names and arguments.get("max_seqlen") is None:
        arguments["max_seqlen"] = states.shape[-2]  # Given no bound, the module would read one from the offsets.
    return type(module).forward(module, **arguments)


def _fused(module: Any, attention: Attention, states: Tensor, arguments: Arguments) -> Any:
    layers: Any = attention.rotating
    q, k, v = [x[0] if states.dim() == 3 else x for x in _project(module, layers, states)]
    # torch 2.11 cannot tell the size of a slice, where the width follows from a count of patches.
    cos, sin = [
        x[:, ::2] if layers.interleaved else x.unflatten(1, (2, -1))[:, 0] for x in arguments["position_embeddings"]
    ]
    offsets = arguments["cu_seqlens"]
    # The wrapper would take the tables of patches that lie on a diagonal for full-width ones.
    out = torch.ops.vitops.rotary_attention.default(
        q, k, v, cos, sin, offsets, layers.interleaved, None, module.scaling
    )
    out = out[0].flatten(1)
    out = getattr(module, layers.output)(out[None] if states.dim() == 3 else out)
    return (out, None) if attention.returns_weights else out


def _project(module: Any, layers: Rotating, states: Tensor) -> list[Tensor]:
    """q, k and v, each `[..., H, D]`. The layers run in stock's order, which hooks can see."""

    def heads(name: str) -> Any:
        return getattr(module, name)(states).unflatten(-1, (-1, module.head_dim))

    def normed(index: int, x: Tensor) -> Any:
        return getattr(module, layers.norms[index])(x) if index < len(layers.norms) else x

    if len(layers.projections) == 3:
        return [normed(index, heads(name)) for index, name in enumerate(layers.projections)]
    packed = heads(layers.projections[0])
    key_heads = (packed.shape[-2] - module.num_heads) // 2
    return [normed(index, x) for index, x in enumerate(packed.split([module.num_heads, key_heads, key_heads], dim=-2))]


def _are_plain_tables(tables: Any, states: Tensor, module: Any, layers: Rotating, mark: Any) -> bool:
    if not isinstance(tables, (tuple, list)) or len(tables) != 2:  # Dynamo in torch 2.9 cannot trace a union of types.
        return False
    cos, sin = tables
    if cos.dim() != 2 or cos.shape != sin.shape or cos.dtype != sin.dtype or cos.shape[0] != states.shape[-2]:
        return False
    if cos.shape[1] % 2 or cos.shape[1] > module.head_dim:
        return False
    if mark is not None:
        return True
    if not is_readable(cos) or cos.requires_grad or sin.requires_grad:  # Each half then has a gradient of its own.
        return False
    both = torch.stack([cos, sin])
    return torch.equal(both[..., ::2], both[..., 1::2]) if layers.interleaved else torch.equal(*both.chunk(2, dim=-1))
