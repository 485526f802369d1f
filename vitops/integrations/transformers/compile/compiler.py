"""The compiled function that a tower's blocks share."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import nn

from vitops._internals import torch as internals
from vitops.integrations.inductor import with_our_pass
from vitops.integrations.transformers import overrides
from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.tracing import collector

# Dynamo's default, 8, is soon spent on dtypes, modes, LoRA adapters and layers that differ in shape.
_MAX_GRAPHS = 256

_CUDA_GRAPHS = "triton.cudagraphs"
_MODES_WITHOUT_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}

_serial = count()
_graphs_allowed = internals.graphs_allowed()


class Compiler:
    """A copy or a pickle compiles anew."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self.is_strict = options, bool(options.get("fullgraph"))
        options, self.wants_graphs = _without_cuda_graphs(options)
        # The parts of a block after a graph break would compile again for every size.
        keywords = with_our_pass(options | {"fullgraph": True})
        if not keywords.get("mode"):  # which `torch.compile` will not take together with options
            own_options = keywords.get("options") or {}
            guard_filter = partial(_guards_to_keep, own_options.get("guard_filter_fn"))
            keywords = keywords | {"options": own_options | {"guard_filter_fn": guard_filter}}
        # Dynamo keeps graphs by code object, and what it has learnt of sizes by name. Each tower gets its own.
        own = FunctionType(_run_block.__code__.replace(co_name=f"run_block_{next(_serial)}"), _run_block.__globals__)
        self.function: Callable[..., Any] = torch.compile(own, **keywords)
        self.failures: dict[Hashable, str] = {}  # why each kind of block could not be compiled
        self._warm: set[Hashable] = set()
        self._first_pass = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self._options,)

    @contextmanager
    def one_pass(self, kind: Hashable) -> Iterator[None]:
        """The first pass of each kind runs alone. Dynamo would compile once for every thread that arrives meanwhile."""
        if kind not in self._warm:
            with self._first_pass:
                if kind not in self._warm:
                    with _graphs_allowed(_MAX_GRAPHS):
                        yield
                    self._warm.add(kind)
                    return
        with _graphs_allowed(_MAX_GRAPHS):
            yield


def _without_cuda_graphs(options: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The options less Inductor's CUDA graphs, and whether they asked for those."""
    mode, own = options.get("mode"), options.get("options") or {}
    if mode in _MODES_WITHOUT_GRAPHS:
        return options | {"mode": _MODES_WITHOUT_GRAPHS[mode]}, True
    if options.get("backend") == "cudagraphs":
        return options | {"backend": "aot_eager"}, True
    if own.get(_CUDA_GRAPHS):
        return options | {"options": own | {_CUDA_GRAPHS: False}}, True
    return options, False


def _guards_to_keep(callers_filter: Callable[[Any], list[bool]] | None, guards: list[Any]) -> list[bool]:
    wanted = callers_filter(guards) if callers_filter else [True] * len(guards)
    return [keep and not _is_needless(guard) for keep, guard in zip(wanted, guards, strict=True)]


def _is_needless(guard: Any) -> bool:
    # A block is compiled only while it holds no hooks but transformers' output hooks, and those are idle.
    if internals.FORWARD_HOOKS in guard.name:
        return True
    # On torch 2.9 and 2.11, Dynamo pins an instance's own `forward` by identity, so no two blocks would share a graph.
    # The guards on an override's function and arguments stay, and they are all that the graph depends on.
    return guard.guard_type == "CLOSURE_MATCH" and overrides.is_ours(guard.value)


def _run_block(block: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    if collector is None:
        return type(block).forward(block, *args, **kwargs)
    # Output hooks inside the block would read a context variable, which cannot be traced. The block's own
    # hook, which records hidden states, runs outside this function.
    token = collector.set(None)
    try:
        return type(block).forward(block, *args, **kwargs)
    finally:
        collector.reset(token)
