"""A family's compiled block. Its arguments are put in the one form that serves every size, so it has one graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vitops._internals.torch import modules_inside
from vitops.integrations import overrides
from vitops.integrations.arguments import Arguments, bind
from vitops.integrations.blocks.block import Block
from vitops.integrations.rewrites import Rewrite, replaced
from vitops.integrations.source import is_library_code
from vitops.integrations.transformers import inspection, marks
from vitops.integrations.transformers.implementations import implementation_of, is_flash
from vitops.integrations.transformers.parts.attention import Attention, Patched
from vitops.integrations.watching import FUNCTION_MODES, as_in_the_forward_pass, why_watched


@dataclass(kw_only=True)
class FamilyBlock(Block):
    attention: Attention
    names: tuple[str, ...]  # the block's positional parameters
    interface: Rewrite

    def run(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: Arguments, uncompiled: Callable[[], Any]
    ) -> tuple[Any, str | None]:
        module, arguments = getattr(block, self.attention.name, block), bind(self.names, args, kwargs)
        assert self.compiler is not None
        if not isinstance(patched := overrides.state_of(module), Patched):
            return uncompiled(), replaced(f"{type(module).__name__}.forward")
        # Stock's attention loops over the segments.
        cause = patched.rewrite.why_changed(module) or self.interface.why_replaced() or why_watched(FUNCTION_MODES)
        if cause := as_in_the_forward_pass(self, cause):
            return uncompiled(), cause
        # Another kind of block may need all that it was given.
        if arguments is None or not is_library_code(type(block).forward):
            cause = self.attention.why_not_plain(module, {})
            return (uncompiled(), cause) if cause else super().run(block, args, kwargs, uncompiled)
        states = arguments[self.names[0]]
        if self.attention.is_batched:
            keywords = self._batched_arguments(module, states, arguments)
        else:
            keywords = self.attention.packed_arguments(module, states, arguments)
        if isinstance(keywords, str):
            return uncompiled(), keywords
        if "attention_mask" in arguments and not self.attention.rotating:  # Such a block has no default for it.
            keywords.setdefault("attention_mask", None)
        # A batch of one would compile apart from a larger one, so all the tiles go as one row, if no layer can tell.
        if not self.attention.is_batched or not all(map(inspection.treats_tokens_alike, modules_inside(block))):
            return self.compiler.run(block, (states.contiguous(),), keywords, uncompiled)
        keywords = {name: _as_one_row(each, states) for name, each in keywords.items()}
        out, cause = self.compiler.run(block, (_as_one_row(states, states),), keywords, uncompiled)
        return out.view(states.shape), cause

    def _batched_arguments(self, module: Any, states: Tensor, arguments: Arguments) -> Arguments | str:
        if cause := self.attention.why_not_plain(module, arguments):
            return cause
        if states.dim() != 3:
            return "its input is not [tiles, tokens, channels]"
        if (segments := self._segments(module, states, arguments)) is None:
            return "its attention_mask is more than padding, segments and a window"
        segments = marks.as_if_padded(segments, states, implementation_of(module.config))
        kept = {name: arguments[name] for name in ("position_embeddings", "position_ids") if name in arguments}
        return kept | {"attention_mask": segments._replace(mask=None)}

    def _segments(self, module: Any, states: Tensor, arguments: Arguments) -> marks.Segments | None:
        mask, implementation = arguments.get("attention_mask"), implementation_of(module.config)
        mark = marks.mark_among(mask, arguments.get("max_seqlen"))
        if isinstance(mark, marks.Segments):
            return mark.after_a_move()
        # Only a flash kernel reads the interface's own keyword.
        is_read = self.attention.offsets in overrides.state_of(module).names or is_flash(implementation) or mark
        if is_read and isinstance(offsets := arguments.get(self.attention.offsets), Tensor):
            trusted = marks.checked(offsets, states.shape[1], mark) if mask is None and len(states) == 1 else None
            return None if trusted is None else marks.Segments(trusted)
        real = marks.real_tokens(mask, states, implementation)
        is_padding = mask is None or real is not None
        return marks.segments_of(real, states, implementation, may_read=True) if is_padding else None


def _as_one_row(value: Any, states: Tensor) -> Any:
    if type(value) is tuple:
        return tuple(_as_one_row(each, states) for each in value)
    is_by_token = isinstance(value, Tensor) and value.dim() == 3 and value.shape[:2] == states.shape[:2]
    return value.contiguous().view(1, -1, value.shape[2]) if is_by_token else value
