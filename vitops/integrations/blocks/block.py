"""A block's `forward`: on one segment if it is packed, compiled where that is safe, and otherwise as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from vitops._internals.torch import modules_inside
from vitops.integrations import overrides, watching
from vitops.integrations.arguments import Arguments, first_tensor
from vitops.integrations.attention import mode
from vitops.integrations.blocks.compiler import Compiler
from vitops.integrations.blocks.one_segment import possible_offsets
from vitops.integrations.blocks.packed import Packed
from vitops.integrations.notices import Notices
from vitops.integrations.records import NOT_COMPILED, RUNS_UNCOMPILED, Account
from vitops.integrations.rewrites import replaced

# Dynamo's guards miss hooks (pytorch#138942). Function modes do not block compiling: it traces them and guards on them.
_BLOCKS_COMPILING = watching.DISPATCH_MODES | watching.TRANSFORMS | watching.HOOKS | watching.RECORDING
_BLOCKS_COMPILING |= watching.OFFLOADING


@dataclass
class Block:
    """What a block's `forward` is given."""

    account: Account
    notices: Notices
    compiler: Compiler | None
    packed: Packed | None = None
    calls_sdpa: bool = False  # True if the block's own code does, and not just a module inside it.

    def run(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: Arguments, uncompiled: Callable[[], Any]
    ) -> tuple[Any, str | None]:
        """The block's output and, if that came from `uncompiled`, the cause."""
        assert self.compiler is not None
        # Tokens often come as a transposed view, which is slow. A user's own code may count on those strides.
        if args and _holds_tokens(args[0]) and type(block).__module__.startswith("transformers."):
            args = args[0].contiguous(), *args[1:]
        out, cause = self.compiler.run(block, args, kwargs, uncompiled)
        if not cause:
            self.account.why_stock = self.compiler.why_sdpa
        return out, cause


def _holds_tokens(x: Any) -> bool:
    """Whether it is `[B, T, C]`, or a convolution's output that has been permuted to `[B, H, W, C]`."""
    dims = getattr(x, "ndim", 0)
    return dims == 3 or (dims == 4 and isinstance(x, Tensor) and x.permute(0, 3, 1, 2).is_contiguous())


def install(block: nn.Module, state: Block) -> None:
    account = state.account
    if not overrides.has_foreign_forward(block):
        is_same = getattr(overrides.state_of(block), "compiler", None) is state.compiler
        account.compiling = account.compiling if is_same else "compiles at its first call"
        overrides.override(block, _forward, state)
    elif state.compiler:
        cause = replaced(f"{type(block).__name__}.forward")
        account.compiling = f"{NOT_COMPILED}, because {cause}"
        state.notices.give(RUNS_UNCOMPILED, cause)


def _forward(block: Any, state: Block, /, *args: Any, **kwargs: Any) -> Any:
    x = first_tensor(args, kwargs)
    if x is None or watching.is_traced(x):  # Under a tracer, the block is part of a larger graph.
        return type(block).forward(block, *args, **kwargs)
    own = partial(mode.forward, block, mode.SWAPPED) if state.calls_sdpa else partial(type(block).forward, block)
    if x.is_nested or (tokens := x.shape[:-1].numel()) < 2:  # A single token would get a graph of its own.
        return own(*args, **kwargs)
    names = possible_offsets(args, kwargs, tokens) if state.packed else ()
    if not names and not state.compiler:
        return own(*args, **kwargs)

    uncompiled, ran = partial(own, *args, **kwargs), None
    if state.packed and names:
        ran = state.packed.run(block, args, kwargs, names, state.compiler, state.account, uncompiled)
    if not state.compiler:
        return ran[0] if ran else uncompiled()
    if not ran:
        cause = watching.as_in_the_forward_pass(block, watching.why_watched(_BLOCKS_COMPILING, modules_inside(block)))
        ran = (uncompiled(), cause) if cause else state.run(block, args, kwargs, uncompiled)
    out, cause = ran
    if cause:
        state.account.compiling = f"last ran uncompiled, because {cause}"
        state.notices.give(RUNS_UNCOMPILED, cause)
    elif cause is None:  # An empty cause leaves the account as it was.
        state.account.compiling = "compiled"
    return out
