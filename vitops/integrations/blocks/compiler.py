"""The compiled function that the blocks of one class share."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from vitops._internals import torch as internals
from vitops._internals import transformers as transformers_internals
from vitops._internals.transformers import while_a_block_compiles
from vitops.integrations import overrides
from vitops.integrations.arguments import Arguments, first_tensor
from vitops.integrations.attention.graph import why_sdpa_stays
from vitops.integrations.inductor.backend import with_our_attention
from vitops.integrations.notices import first_line
from vitops.ops import fingerprint

# Dynamo's default, 8, is soon spent on dtypes, modes, LoRA adapters and layers that differ in shape.
_MAX_GRAPHS = 256
# These bound what one block may ask for, in code that depends on its input's size or on a value that keeps changing.
_MAX_SIZES_OF_A_BLOCK, _MAX_GRAPHS_OF_A_BLOCK = 3, 8
_CUDA_GRAPHS = "triton.cudagraphs"
_MODES_WITHOUT_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}

_READS_VALUES = re.compile(r"data.?dependent|dynamic shape operator|unbacked|\bu\d+\b", re.IGNORECASE)

_NO_GRAPH = object()
_serial, _lock = count(), threading.RLock()
_without_compiling = internals.without_compiling.or_else(lambda function: lambda *args: _NO_GRAPH)
_dynamo_settings = internals.dynamo_settings()


class Compiler:
    """It takes `torch.compile`'s options. A copy or a pickle compiles anew."""

    def __init__(self, options: dict[str, Any], limits_graphs: bool = False, has_few_kinds: bool = False) -> None:
        """If it `limits_graphs`, a block that keeps needing new graphs stops getting them.

        `has_few_kinds` is said of the whole model's blocks, and shortens the first call.
        """
        self._options, self._limits_graphs, self._has_few_kinds = options, limits_graphs, has_few_kinds
        self.is_strict = bool(options.get("fullgraph"))
        self.why_sdpa: str | None = None  # why the latest graph keeps a call of SDPA
        keywords, self.wants_cuda_graphs = _without_cuda_graphs(options)
        settings = dict(keywords.pop("options", None) or {})
        guard_filter = partial(_guards_to_keep, settings.pop("guard_filter_fn", None))
        backend = with_our_attention(keywords.pop("backend", None), keywords.pop("mode", None), settings, has_few_kinds)
        backend = partial(self._noting_sdpa, backend) if callable(backend) else backend
        # The parts of a block after a graph break would compile again for every size.
        keywords |= {"backend": backend, "fullgraph": True, "options": {"guard_filter_fn": guard_filter}}
        # Dynamo keeps graphs by code object, and what it has learnt of sizes by name, so each compiler has its own.
        function = FunctionType(_run_block.__code__.replace(co_name=f"run_block_{next(_serial)}"), globals())
        self._compile_and_run: Callable[..., Any] = torch.compile(function, **keywords)
        self._run_if_compiled = _without_compiling(function)
        self._failures: dict[Hashable, str] = {}
        # The input sizes of each graph, by kind of call and by block.
        self._sizes: dict[Hashable, list[Hashable]] = defaultdict(list)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self._options, self._limits_graphs, self._has_few_kinds)

    def _noting_sdpa(self, backend: Callable[..., Any], graph: GraphModule, inputs: list[Any]) -> Any:
        self.why_sdpa = why_sdpa_stays(graph)
        return backend(graph, inputs)

    def run(
        self,
        block: nn.Module,
        args: tuple[Any, ...],
        kwargs: Arguments,
        uncompiled: Callable[[], Any],
        forward: Callable[..., Any] | None = None,
        before_compiling: Callable[[], object] = lambda: None,
    ) -> tuple[Any, str | None]:
        """The output of `forward`, by default the block's own. If it came from `uncompiled`, also the cause."""
        call = block, args, kwargs, forward, internals.shadowed_names(block)
        if (out := self._run_if_compiled(*call)) is not _NO_GRAPH:
            return out, None
        kind, size = _kind_and_size(block, args, kwargs)
        if cause := self._failures.get(kind):
            return uncompiled(), cause
        # Without the lock, Dynamo would compile once for every thread that arrives meanwhile.
        with _lock:
            if (out := self._run_if_compiled(*call)) is not _NO_GRAPH:
                return out, None
            sizes = self._sizes[kind, id(block)]
            if self._limits_graphs and (
                len(sizes) == _MAX_GRAPHS_OF_A_BLOCK or len({*sizes, size}) > _MAX_SIZES_OF_A_BLOCK
            ):
                cause = (
                    "it keeps needing new graphs, and this call fits none that it has: pad its inputs to a few sizes"
                )
            else:
                before_compiling()
                try:
                    with _settings(args, kwargs), while_a_block_compiles():
                        out = self._compile_and_run(*call)
                except Exception as error:
                    if self.is_strict or not internals.is_from_compiling(error):
                        raise
                    cause = _in_plain_words(error)
        if out is not _NO_GRAPH:
            sizes.append(size)
            return out, None
        out = uncompiled()  # If this raises too, the fault was the input's, and the next call may compile.
        if cause:
            self._failures[kind] = cause
        return out, cause


def _run_block(block: nn.Module, args: tuple[Any, ...], kwargs: Arguments, forward: Any, shadowed: str) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # No graph fits this call, or the user has turned compiling off.
        return _NO_GRAPH
    assert "?" not in shadowed  # To read it adds a guard, where Dynamo's own miss such names (pytorch#197859).
    return (type(block).forward if forward is None else forward)(block, *args, **kwargs)


def _in_plain_words(error: Exception) -> str:
    frames = [each for each in internals.users_stack(error) if "vitops" not in Path(each.filename).parts[-5:-1]]
    where = f", at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    if _READS_VALUES.search(f"{type(error).__name__} {error}"):
        cause = f"its code branches on the values in a tensor, or takes a size from them{where}"
        return f"torch.compile cannot take it, since {cause}: do that outside the block, or use torch.where"
    return f"torch.compile cannot take it ({first_line(error)}){where}: pass fullgraph=True to see the whole error"


@contextmanager
def _settings(args: tuple[Any, ...], kwargs: Arguments) -> Iterator[None]:
    """For one compile of ours, in which the sizes of these arguments' tensors are symbols from the first call on.

    Integers stay constants, except beside offsets, where one is the longest length. So do the sides of an input that is
    laid out as an image: such a block cuts windows, and with symbols that takes minutes to compile.
    """
    given = {f"L['args'][{index}]": x for index, x in enumerate(args)}
    given |= {f"L['kwargs'][{name!r}]": x for name, x in kwargs.items()}
    is_image = getattr(first_tensor(args, kwargs), "ndim", 0) > 3
    # Symbols for the base of a view would only add guards.
    sources = [rf"{re.escape(name)}(?!.*\._base){':0' * is_image}" for name, x in given.items() if _holds_tensors(x)]
    if any(isinstance(x, Tensor) and x.dim() == 1 and not x.is_floating_point() for x in given.values()):
        sources += [re.escape(name) for name, x in given.items() if type(x) is int and "_first" not in name]
    settings = {"specialize_int": True, "capture_scalar_outputs": True}
    config: Any = torch.compiler.config
    with (
        config.patch(dynamic_sources=",".join(filter(None, (config.dynamic_sources, *sources)))),
        _dynamo_settings(_MAX_GRAPHS, **settings, **({"automatic_dynamic_shapes": False} if is_image else {})),
        internals.compiling_the_backward_pass_too(),
        fingerprint.for_one_compile(),
    ):
        yield


def _holds_tensors(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return isinstance(value, Tensor) or any(map(_holds_tensors, values))


def _kind_and_size(block: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Hashable, Hashable]:
    """All that a graph or a failure may depend on: the shapes of the inputs, and apart from them all the rest."""
    given = (*args, *kwargs.values())
    tensors = [each for each in given if isinstance(each, Tensor)]
    inputs = *kwargs, *map(type, given), *[(x.dtype, x.device, x.requires_grad) for x in tensors]
    modules = tuple((type(each), vars(each).get("forward", "").__class__) for each in block.modules())
    weights = tuple(
        (name, type(each), each.dtype, each.shape, each.requires_grad) for name, each in block.named_parameters()
    )
    modes = block.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    checkpoint = id(transformers_internals.checkpoint_function(block))
    return (inputs, modules, weights, modes, checkpoint), tuple(x.shape for x in tensors)


def _without_cuda_graphs(options: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The options less Inductor's CUDA graphs, and whether they asked for those."""
    mode, settings = options.get("mode"), options.get("options") or {}
    if mode in _MODES_WITHOUT_GRAPHS:
        return options | {"mode": _MODES_WITHOUT_GRAPHS[mode]}, True
    if options.get("backend") == "cudagraphs":
        return options | {"backend": "aot_eager"}, True
    if settings.get(_CUDA_GRAPHS):
        return options | {"options": settings | {_CUDA_GRAPHS: False}}, True
    return dict(options), False


def _guards_to_keep(users_filter: Callable[[Any], list[bool]] | None, guards: list[Any]) -> list[bool]:
    wanted = users_filter(guards) if users_filter else [True] * len(guards)
    return [keep and not _is_needless(guard) for keep, guard in zip(wanted, guards, strict=True)]


def _is_needless(guard: Any) -> bool:
    # A block is compiled only while it holds no hooks but the output hooks of transformers, and those are idle.
    if internals.FORWARD_HOOKS in guard.name or transformers_internals.COLLECTOR in guard.name:
        return True
    # On torch 2.9 and 2.11, Dynamo pins an instance's own `forward` by identity, so no two blocks would share a graph.
    # The guards on an override's function and arguments stay, and they are all that the graph depends on.
    return guard.guard_type == "CLOSURE_MATCH" and overrides.is_ours(guard.value)
