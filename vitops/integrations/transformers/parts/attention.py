"""What every kind of attention module shares: the choice between our ops and its own `forward`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.arguments import Arguments, bind, is_set
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.parts.marks import UNCOVERED, Vouched, checked
from vitops.integrations.transformers.tracing import Recording, is_readable

RUNS_AS_STOCK = "attention runs on transformers' own code"
OUR_NAME, SELECTED_NAME = "vitops", "vitops_selected"
# With "flash" in the name, attention modules pass their offsets on rather than slice by them.
SELECTED_PACKED_NAME = "vitops_flash"
# Stock hands these on to its kernel, where each has an effect or raises. It ignores any other keyword.
_KERNEL_KEYWORDS = ("is_causal", "scaling", "dropout", "position_bias", "softcap", "sliding_window", "s_aux")


class BlockCall(NamedTuple):
    """A block's arguments in the one form that serves every size."""

    states: Tensor
    keywords: Arguments


@dataclass(frozen=True)
class Attention(ABC):
    """Where an attention module keeps its layers. A subclass knows how it is told of the segments."""

    name: str = "attn"  # in its block
    projections: tuple[str, ...] = ("qkv",)  # one packed layer, or one each for q, k and v
    output: str = "proj"
    norms: tuple[str, ...] = ()  # of q and k, and perhaps of v
    scale: str = "scaling"
    dropout: str | None = "attention_dropout"
    returns_weights: bool = False  # it returns (output, weights)

    @abstractmethod
    def is_vouched(self, arguments: Arguments) -> bool:
        """Whether we have marked the call: its values are known to be regular, and only library code sees it."""

    @abstractmethod
    def why_inexpressible(self, module: Any, arguments: Arguments) -> str | None:
        """What in a call our ops cannot express. A block's arguments will do, too."""

    @abstractmethod
    def attend(self, module: Any, states: Tensor, arguments: Arguments) -> Tensor:
        """The input of the output projection."""

    @abstractmethod
    def as_stock(self, arguments: Arguments) -> Arguments:
        """With none of our marks or padding."""

    @abstractmethod
    def block_call(self, block: Any, states: Tensor, arguments: Arguments, *, is_all_stock: bool) -> BlockCall | None:
        """For a block of transformers' own, whose call is expressible. None if it needs all that it was given.

        `is_all_stock`: every module in it is known to run its library's `forward`.
        """

    @abstractmethod
    def growing(self, states: Tensor, arguments: Arguments) -> list[tuple[Tensor, int]]:
        """Each tensor and dimension of a block's arguments that grows with the input."""

    def is_known_expressible(self, arguments: Arguments) -> bool:
        return False

    def project(self, module: Any, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each `[..., H, D]`."""
        if len(self.projections) == 1:
            heads = self._heads(module, 0, states)
            key_heads = (heads.shape[-2] - module.num_heads) // 2
            parts = heads.split([module.num_heads, key_heads, key_heads], dim=-2)
            q, k, v = [self._normed(module, index, parts[index]) for index in range(3)]
        else:  # in stock's order, which hooks can see
            q, k, v = [self._normed(module, index, self._heads(module, index, states)) for index in range(3)]
        return q, k, v

    def _heads(self, module: Any, index: int, states: Tensor) -> Any:
        return getattr(module, self.projections[index])(states).unflatten(-1, (-1, module.head_dim))

    def _normed(self, module: Any, index: int, x: Tensor) -> Any:
        return getattr(module, self.norms[index])(x) if index < len(self.norms) else x


def why_kernel_differs(arguments: Arguments, *more_keywords: str) -> str | None:
    for name in (*more_keywords, *_KERNEL_KEYWORDS):
        if name in arguments and is_set(arguments[name]):
            return f"it was given {name}"
    return None


def why_bad_offsets(offsets: Any, tokens: int, mark: object) -> str | None:
    if not isinstance(offsets, Tensor) or offsets.dim() != 1 or offsets.dtype not in (torch.int32, torch.int64):
        return "cu_seqlens is not a vector of int32 or int64"
    return UNCOVERED if is_readable(offsets) and checked(offsets, tokens, mark) is None else None


def trusted(offsets: Tensor, tokens: int, mark: object) -> Any:
    """Of offsets that are not bad."""
    if isinstance(mark, Vouched):
        return offsets
    if is_readable(offsets):
        return checked(offsets, tokens, mark)
    torch_internals.assert_on_device(offsets[-1] == tokens, UNCOVERED)
    return offsets


@dataclass(frozen=True)
class Patched:
    """What a patched attention module is given."""

    attention: Attention
    stock_forward: Any
    names: tuple[str, ...]  # of its positional parameters
    notices: Notices
    recording: Recording = field(default_factory=Recording)

    def why_stock(self, module: Any, arguments: Arguments, is_observed: bool) -> str | None:
        """`is_observed`: whether a user's code may look at what the module returns."""
        return self.why_always_stock(module, is_observed) or self.attention.why_inexpressible(module, arguments)

    def why_always_stock(self, module: Any, is_observed: bool) -> str | None:
        dropout = self.attention.dropout
        if type(module).forward is not self.stock_forward:
            return f"{type(module).__name__}.forward is not transformers' own"
        if dropout and getattr(module, dropout) and module.training:  # in this order, `train()` compiles nothing
            return f"vitops has no {dropout}"
        implementation = internals.attention_implementation(module.config)
        if not is_plain_implementation(implementation):
            return f"the attention implementation {implementation!r} is not one of transformers' own"
        if self.attention.returns_weights:
            is_recorded = bool(torch_internals.hooks_of(module)) and self.recording.is_inside_blocks(module)
            if is_recorded or (is_observed and implementation == "eager"):
                return "its weights may be wanted, and vitops never forms them"
        return None


@torch.compiler.assume_constant_result
def is_plain_implementation(name: str | None) -> bool:
    """By what is registered under the name, which a user may have replaced."""
    function = inspection.attention_functions().get(name or "eager")
    if function is None:
        return name in (None, "eager") or is_flash(name)
    if not inspection.is_library_code(getattr(function, "func", function)):
        return name in (OUR_NAME, SELECTED_NAME, SELECTED_PACKED_NAME)
    return name in ("sdpa", "flex_attention") or is_flash(name)


def is_flash(name: str | None) -> bool:
    return name is not None and "flash" in name and name.startswith(("flash_attention", "kernels-community/", "vitops"))


def forward(module: Any, patched: Patched, /, *args: Any, **kwargs: Any) -> Any:
    attention, arguments = patched.attention, bind(patched.names, args, kwargs)
    if arguments is None:
        return type(module).forward(module, *args, **kwargs)
    states = arguments[patched.names[0]]
    is_known = attention.is_known_expressible(arguments)
    if not is_known and (cause := patched.why_stock(module, arguments, not attention.is_vouched(arguments))):
        patched.notices.give(RUNS_AS_STOCK, cause)
        return type(module).forward(module, **attention.as_stock(arguments))
    out = getattr(module, attention.output)(attention.attend(module, states, arguments))
    return (out, None) if attention.returns_weights else out
