"""A block's `forward`: compiled where that is safe and succeeds, and otherwise as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as transformers_internals
from vitops._internals.private import MissingNameError
from vitops.integrations import overrides
from vitops.integrations.arguments import Arguments, first_tensor
from vitops.integrations.attention import mode
from vitops.integrations.blocks.compiler import Compiler
from vitops.integrations.notices import Notices
from vitops.integrations.tracing import as_in_the_forward_pass, dispatch_modes, in_func_transform, is_traced

RUNS_UNCOMPILED = "a block runs uncompiled"


@dataclass
class CompiledBlock:
    """What a compiled block's `forward` is given."""

    compiler: Compiler
    notices: Notices
    calls_sdpa: bool = False  # This is true if the block's own code does, and not just a module inside it.
    why_uncompiled: str | None = None  # This is for `describe`, and tells of the last call.
    own_obstacle: Callable[[nn.Module], str | None] | None = None  # This adds to `obstacle_in`, for some blocks.

    def run(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: Arguments, uncompiled: Callable[[], Any]
    ) -> tuple[Any, str | None]:
        """The block's output and, if that came from `uncompiled`, the cause."""
        # Tokens often come as a transposed view, which is slow. A user's own code may count on those strides.
        if args and _holds_tokens(args[0]) and type(block).__module__.startswith("transformers."):
            args = args[0].contiguous(), *args[1:]
        return self.compiler.run(block, args, kwargs, uncompiled)


def _holds_tokens(x: Any) -> bool:
    """Whether it is `[B, T, C]`, or a convolution's output that has been permuted to `[B, H, W, C]`."""
    dims = getattr(x, "ndim", 0)
    return dims == 3 or (dims == 4 and isinstance(x, Tensor) and x.permute(0, 3, 1, 2).is_contiguous())


def install(block: nn.Module, state: CompiledBlock) -> None:
    if overrides.has_foreign_forward(block):
        state.notices.give(RUNS_UNCOMPILED, f"{type(block).__name__}.forward has been replaced on the instance")
    else:
        overrides.override(block, _forward, state)


def _forward(block: Any, state: CompiledBlock, /, *args: Any, **kwargs: Any) -> Any:
    x = first_tensor(args, kwargs)
    if x is None or is_traced(x):  # Under a tracer, the block is part of a larger graph.
        return type(block).forward(block, *args, **kwargs)
    own_forward = (
        partial(mode.forward, block, mode.SWAPPED) if state.calls_sdpa else partial(type(block).forward, block)
    )
    uncompiled = partial(own_forward, *args, **kwargs)
    if x.is_nested or x.shape[:-1].numel() < 2:  # A single token would get a graph of its own.
        return uncompiled()
    cause = _obstacle_in_the_process() or obstacle_in(block) or (state.own_obstacle and state.own_obstacle(block))
    if cause := as_in_the_forward_pass(block, cause):
        out = uncompiled()
    else:
        out, cause = state.run(block, args, kwargs, uncompiled)
    state.why_uncompiled = cause
    if cause:
        state.notices.give(RUNS_UNCOMPILED, cause)
    return out


def _obstacle_in_the_process() -> str | None:
    """A function mode is none, since Dynamo traces it and guards on it."""
    if dispatch_modes():
        return "a dispatch mode, such as FlopCounterMode, is active"
    if in_func_transform() or torch_internals.in_forward_mode():
        return "a torch.func transform or forward-mode AD is active"
    return None


def obstacle_in(block: nn.Module) -> str | None:
    """What would make the compiled block wrong with no error. Dynamo's guards miss hooks (pytorch#138942)."""
    try:
        if torch_internals.has_global_hooks():
            return "there are global module hooks"
        inside = torch_internals.modules_inside(block)
        if transformers_internals.are_any_offloaded(inside):
            return "its weights are offloaded"
        if not (hooks := torch_internals.hooks_of(*inside)):
            return None
        if not all(map(transformers_internals.is_output_hook, hooks)):
            return "there are hooks inside it"
        is_recorded = any(map(transformers_internals.has_outputs_to_record, hooks))
        return "outputs from inside the blocks were asked for" if is_recorded else None
    except MissingNameError as error:
        return str(error)
