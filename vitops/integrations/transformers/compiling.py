"""`compile`: one compiled block, shared by every layer and every image size.

The blocks hold all but a sliver of a tower's work. What is around them stays eager, so image counts and
output options never reach the compiler, and depth adds nothing to the cold start.
"""

from collections.abc import Callable, Hashable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from vitops.integrations.transformers import overrides, plan
from vitops.integrations.transformers.families import find_towers, refusal
from vitops.integrations.transformers.patching import Model, check_module, patch


def compile(tower: Model, **options: Any) -> Model:
    """Patch `tower`, or each tower that it holds, and compile it in place. Returns what it was given.

    It compiles during its first call, and after that only for a new dtype, device, grad mode or autocast
    state. `options` go to `torch.compile`; `fullgraph` is on by default.
    """
    check_module(tower)
    compiler = _Compiler({"fullgraph": True, "dynamic": False} | options)
    compiler.function(None)  # a bad option fails here, before anything changes
    blocks = [_unwrapped(block) for found in find_towers(tower) for block in plan.blocks(found)]
    for block in blocks:
        if overrides.has_foreign_override(block, "forward"):
            raise refusal(f"{type(block).__name__}.forward is not transformers' own")
    patch(tower)
    for block in blocks:
        shapes = tuple(parameter.shape for parameter in block.parameters())
        overrides.override(block, "forward", _compiled_forward, compiler, shapes)
    return tower


def _unwrapped(block: nn.Module) -> nn.Module:
    return getattr(block, "_checkpoint_wrapped_module", block)


class _Compiler:
    """Compiled block functions, made on demand. A copy or a pickle keeps only the options."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._functions: dict[Hashable, Callable[..., Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiler, (self._options,)

    def function(self, key: Hashable) -> Callable[..., Tensor]:
        if key not in self._functions:
            from vitops.integrations.inductor import with_our_pass  # imports Inductor

            # Dynamo allows a code object only a few graphs, so each key gets a copy of its own.
            own = FunctionType(_run_block.__code__.replace(), _run_block.__globals__)
            keywords = with_our_pass(self._options)
            options = keywords.get("options") or {}
            options = options | {"guard_filter_fn": partial(_guards_to_keep, options.get("guard_filter_fn"))}
            self._functions[key] = torch.compile(own, **(keywords | {"options": options}))
        return self._functions[key]


def _guards_to_keep(callers_filter: Callable[[Any], list[bool]] | None, guards: list[Any]) -> list[bool]:
    """On torch 2.9 and 2.11, Dynamo pins an instance's own `forward` by identity, so no two blocks share a graph.

    The guards on an override's function and arguments stay, and they are all that the graph depends on.
    """
    wanted = callers_filter(guards) if callers_filter else [True] * len(guards)
    return [
        keep and not (guard.guard_type == "CLOSURE_MATCH" and overrides.is_ours(guard.value))
        for keep, guard in zip(wanted, guards, strict=True)
    ]


def _compiled_forward(block: Any, compiler: _Compiler, shapes: Hashable, hidden_states: Tensor, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # part of a larger graph
        return type(block).forward(block, hidden_states, **kwargs)
    # The block needs no other keyword, and each would add guards.
    hidden_states = _dynamic(hidden_states, hidden_states.dim() - 2)
    inputs: dict[str, Any] = {"cu_seqlens": _dynamic(kwargs["cu_seqlens"], 0)}
    if tables := kwargs.get("position_embeddings"):
        inputs["position_embeddings"] = tuple(_dynamic(table, 0) for table in tables)
    device = hidden_states.device
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    key = shapes, hidden_states.dtype, device, torch.is_grad_enabled(), autocast
    return compiler.function(key)(block, hidden_states, inputs)


def _dynamic(x: Tensor, dim: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(x, dim)
    return x


def _run_block(block: Any, hidden_states: Tensor, inputs: dict[str, Any]) -> Any:
    from transformers.utils.output_capturing import _active_collector

    # Output hooks inside the block would read a context variable, which cannot be traced. The block's own
    # hook, which records hidden states, runs outside this function.
    token = _active_collector.set(None)
    try:
        return type(block).forward(block, hidden_states, **inputs)
    finally:
        _active_collector.reset(token)
