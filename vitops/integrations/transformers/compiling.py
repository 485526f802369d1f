"""`compile`: one compiled block, shared by every layer and every image size.

The blocks hold all but a sliver of a tower's work. What is around them stays eager, so image counts and
output options never reach the compiler, and depth adds nothing to the cold start.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from vitops.integrations.transformers import overrides, plan
from vitops.integrations.transformers.families import find_towers, refusal
from vitops.integrations.transformers.patching import Model, check_module, patch

# Dynamo's default, 8, is soon spent on dtypes, modes, LoRA adapters and layers that differ in shape.
_MAX_GRAPHS = 256
_OUTPUT_HOOKS = "transformers.utils.output_capturing"


def compile(tower: Model, **options: Any) -> Model:
    """Patch `tower`, or each tower that it holds, and compile it in place. Returns what it was given.

    It compiles during its first call, and after that only for a new dtype, device, grad mode or autocast
    state. `options` go to `torch.compile`; `fullgraph` is on by default.
    """
    check_module(tower)
    compiler = _Compiler({"fullgraph": True, "dynamic": False} | options)  # a bad option fails before any change
    blocks = [_unwrapped(block) for found in find_towers(tower) for block in plan.blocks(found)]
    for block in blocks:
        if overrides.has_foreign_override(block, "forward"):
            raise refusal(f"{type(block).__name__}.forward is not transformers' own")
    patch(tower)
    for block in blocks:
        overrides.override(block, "forward", _compiled_forward, compiler)
    return tower


def _unwrapped(block: nn.Module) -> nn.Module:
    return getattr(block, "_checkpoint_wrapped_module", block)


class _Compiler:
    """The compiled function that one call of `compile` gives its blocks. A copy or a pickle compiles anew."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        from vitops.integrations.inductor import with_our_pass  # imports Inductor

        self._keywords = keywords
        keywords = with_our_pass(keywords)
        if not keywords.get("mode"):  # which `torch.compile` will not take together with options
            options = keywords.get("options") or {}
            guard_filter = partial(_guards_to_keep, options.get("guard_filter_fn"))
            keywords = keywords | {"options": options | {"guard_filter_fn": guard_filter}}
        # Dynamo keeps and counts graphs by code object, so each tower gets a copy of its own.
        own = FunctionType(_run_block.__code__.replace(), _run_block.__globals__)
        self.function: Callable[..., Any] = torch.compile(own, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiler, (self._keywords,)


def _guards_to_keep(callers_filter: Callable[[Any], list[bool]] | None, guards: list[Any]) -> list[bool]:
    """On torch 2.9 and 2.11, Dynamo pins an instance's own `forward` by identity, so no two blocks share a graph.

    The guards on an override's function and arguments stay, and they are all that the graph depends on.
    """
    wanted = callers_filter(guards) if callers_filter else [True] * len(guards)
    return [
        keep and not (guard.guard_type == "CLOSURE_MATCH" and overrides.is_ours(guard.value))
        for keep, guard in zip(wanted, guards, strict=True)
    ]


def _compiled_forward(block: Any, compiler: _Compiler, hidden_states: Tensor, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _has_hooks_inside(block):  # the first: it is part of a larger graph
        return type(block).forward(block, hidden_states, **kwargs)
    # The block needs no other keyword, and each would add guards.
    hidden_states = _dynamic(hidden_states, hidden_states.dim() - 2)
    inputs: dict[str, Any] = {"cu_seqlens": _dynamic(kwargs["cu_seqlens"], 0)}
    if tables := kwargs.get("position_embeddings"):
        inputs["position_embeddings"] = tuple(_dynamic(table, 0) for table in tables)
    with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
        return compiler.function(block, hidden_states, inputs)


def _has_hooks_inside(block: nn.Module) -> bool:
    """Dynamo does not guard on hooks, so such a block would silently run another block's graph without them."""
    for module in islice(block.modules(), 1, None):
        if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
        if any(getattr(hook, "__module__", None) != _OUTPUT_HOOKS for hook in module._forward_hooks.values()):
            return True
        if getattr(vars(module).get("_hf_hook"), "offload", False):  # accelerate's, which cannot be traced
            return True
    return False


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
