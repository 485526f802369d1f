"""When a block that is handed offsets runs on one segment: only along calls that a proof has covered."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals.torch import modules_inside
from vitops.integrations import overrides, watching
from vitops.integrations.arguments import Arguments
from vitops.integrations.attention import call
from vitops.integrations.blocks import one_segment
from vitops.integrations.blocks.compiler import Compiler
from vitops.integrations.blocks.one_segment import Form, Name, in_a_graph
from vitops.integrations.blocks.proof import CheckedCut, Failure, Trace, prove, shrunk, step_of
from vitops.integrations.blocks.side_effects import RandomState
from vitops.integrations.records import Account
from vitops.integrations.rewrites import replaced

_MAX_CHANGES = 16  # of one block's settings or calls, in one mode
# Each of these would see one segment where stock has several.
_WATCHERS = watching.ANY_MODE | watching.HOOKS | watching.RECORDING | watching.OFFLOADING
_PLAIN, _FLAGS = (bool, int, str, Enum), (bool, str, type(None))

Ran = tuple[Any, str | None]  # an output, and why no graph gave it


class Traces(dict[Trace, int]):
    """The most tokens at which each trace was proven, for the blocks of one class. A copy proves them anew."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, ()


@dataclass
class _Verdict:
    """On one block in one mode."""

    traces: dict[Hashable, Trace] = field(default_factory=dict)  # by its settings
    failures: dict[tuple[Name, ...], Failure] = field(default_factory=dict)  # by the arguments that spell the cuts
    final: Failure | None = None  # Nothing that the block is handed will do.
    changes: int = 0


class _UnprovenError(BaseException):
    """It passes through the block's own code, which may catch any `Exception`."""


class _Following(CheckedCut):
    """It stops the block before any call that leaves the trace."""

    def __init__(self, offsets: Tensor, tokens: int, trace: Trace) -> None:
        super().__init__(offsets, tokens)
        self.steps = iter(trace)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (step := step_of(func, args, kwargs)) and step != next(self.steps, None):
            raise _UnprovenError
        if func is not call.SDPA:
            return func(*args, **(kwargs or {}))
        if self.why_not(args, kwargs or {}):
            raise _UnprovenError
        return self.attend(call.Sdpa(*args, **(kwargs or {})))


class Packed:
    """What is known of one block."""

    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._verdicts: dict[Hashable, _Verdict] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self._traces,)

    def run(
        self,
        block: nn.Module,
        args: tuple[Any, ...],
        kwargs: Arguments,
        names: tuple[Name, ...],
        compiler: Compiler | None,
        account: Account,
        as_it_is: Callable[[], Any],
    ) -> Ran | None:
        """`names` are the arguments that may be offsets. None leaves the block to run as any other does."""
        verdict = self._verdicts.setdefault((names, block.training, torch.is_grad_enabled()), _Verdict())
        # A checkpoint's recomputation must save what its forward pass saved, and so repeats each attempt of that.
        modules = [block, *modules_inside(block)]
        known = verdict.final, set(verdict.failures), _why_watched(modules[1:])
        failure, failed, watcher = watching.as_in_the_forward_pass(verdict, known)
        if not failure:
            given = one_segment.by_name(args, kwargs)
            first = next(name for name, x in given.items() if isinstance(x, Tensor))
            tokens = given[first].shape[:-1].numel()
            if not (found := one_segment.cuts_among({name: given[name] for name in names}, tokens)):
                return None
            if watcher or tokens < one_segment.MIN_TOKENS:
                account.why_uncut = watcher
                return as_it_is(), watcher or ""
            for offsets, forms in found.items():
                attempt = _Attempt(block, modules, args, kwargs, forms, first, list(offsets), verdict, self._traces)
                if tuple(forms) not in failed and (ran := attempt.run(compiler)):
                    account.why_uncut = account.why_stock = None
                    return ran
            tried = [verdict.failures.get(tuple(forms)) for forms in found.values()]
            if not all(tried):  # The block took a path that it may never take again.
                return as_it_is(), ""
            failure = verdict.final = max(filter(None, tried), key=lambda each: each.loops)
        if not failure.loops:
            return None
        account.why_uncut = failure.cause
        if compiler and compiler.is_strict:
            raise RuntimeError(f"{type(block).__name__} cannot be one graph, because {failure.cause}")
        return as_it_is(), failure.cause


def _why_watched(inside: list[nn.Module]) -> str | None:
    for module in inside:  # A copy would still call the original.
        if "forward" in module.__dict__ and overrides.has_foreign_forward(module):
            return replaced(f"{type(module).__name__}.forward")
    return watching.why_watched(_WATCHERS, inside)


@dataclass
class _Attempt:
    """One call of a block, with these of its arguments taken for its segments."""

    block: nn.Module
    modules: list[nn.Module]  # the block and all that it holds
    args: tuple[Any, ...]
    kwargs: Arguments
    forms: dict[Name, Form]
    first: Name  # the argument that holds the tokens
    offsets: list[int]
    verdict: _Verdict
    shared: Traces
    proof: Trace | None = None  # of this very call, once it has one

    def run(self, compiler: Compiler | None) -> Ran | None:
        x = one_segment.by_name(self.args, self.kwargs)[self.first]
        offsets, settings = one_segment.for_our_op(self.offsets, x.device), self._settings()
        restore = RandomState(x).restore if self.block.training else lambda: None

        def uncompiled() -> tuple[Any, None]:
            try:
                return self._along(trace, offsets), None
            except _UnprovenError:
                restore()
            self.verdict.changes += 1
            return self._along(self._prove(settings), offsets), None

        try:
            trace = watching.as_in_the_forward_pass(self.verdict.traces, self._trace_for(settings))
            if compiler is None:
                return uncompiled()
            args, kwargs = one_segment.with_arguments(self.args, self.kwargs, self.forms)
            kwargs |= {"_offsets": offsets, "_first": self.first, "_checks_masks": self._may_mask_by_values()}
            # In a graph, Dynamo's guards tell when a block leaves its trace.
            prove_again = partial(self._prove, settings)
            (out, is_right), cause = compiler.run(self.block, args, kwargs, uncompiled, in_a_graph, prove_again)
            if is_right is None or is_right:
                return out, cause
            restore()
            prove_again()
        except _UnprovenError:
            restore()
        return None

    def _other_arguments(self) -> list[Any]:
        return [x for name, x in one_segment.by_name(self.args, self.kwargs).items() if name not in self.forms]

    def _settings(self) -> Hashable:
        """The flags by which a block may choose how to use its offsets, which a trace on one segment cannot show."""
        owners = [each for module in self.modules for each in (module, module.__dict__.get("config"))]
        values = [x for each in owners for x in dict.values(getattr(each, "__dict__", {})) if isinstance(x, _PLAIN)]
        sizes = len(self.offsets) - 1, self.offsets[-1], max(end - start for start, end in pairwise(self.offsets))
        for x in self._other_arguments():
            if isinstance(x, Tensor) and not x.is_floating_point() and not x.is_complex():
                values.append((bool(x.any()), bool(x.all())))  # type: ignore[arg-type]
            else:
                values.append(x if isinstance(x, _PLAIN) and not (type(x) is int and x in sizes) else type(x))  # type: ignore[arg-type]
        return *self.forms.items(), *values

    def _may_mask_by_values(self) -> bool:
        """Whether a mask could come from anything that the proof did not vary. In a graph, to check one takes long."""
        leaves = [each for x in self._other_arguments() for each in (x if type(x) in (tuple, list) else [x])]
        is_varied = (x.is_floating_point() if isinstance(x, Tensor) else type(x) in _FLAGS for x in leaves)
        held = (x for each in self.modules for x in (*each.buffers(False), *dict.values(vars(each))))
        return not all(is_varied) or any(isinstance(x, Tensor) for x in held)

    def _trace_for(self, settings: Hashable) -> Trace:
        """Each block is proven on a few tokens. At the full count, one proof serves all that make the same calls."""
        if settings not in self.verdict.traces:
            self.verdict.changes += 1
            may_share = self.shared and self.verdict.changes <= _MAX_CHANGES
            found = may_share and prove(self.block, *shrunk(self.args, self.kwargs, self.offsets[-1]), self.forms)
            if not found or isinstance(found, Failure):
                return self._prove(settings)
            self.verdict.traces[settings] = found  # type: ignore[assignment]
        trace = self.verdict.traces[settings]
        # The block takes the count of tokens for a segment's length, and may treat long segments differently.
        return trace if self.shared.get(trace, 0) >= self.offsets[-1] else self._prove(settings)

    def _prove(self, settings: Hashable) -> Trace:
        found = self.proof or prove(self.block, self.args, self.kwargs, self.forms)
        if self.verdict.changes > _MAX_CHANGES and not isinstance(found, Failure):
            found = Failure("its settings or its calls keep changing: give it such numbers as tensors of floats", True)
        if isinstance(found, Failure):
            self.verdict.failures[tuple(self.forms)] = found
            raise _UnprovenError
        self.proof = self.verdict.traces[settings] = found
        self.shared[found] = max(self.shared.get(found, 0), self.offsets[-1])
        return found

    def _along(self, trace: Trace, offsets: Tensor) -> Any:
        whole = {name: form.whole(self.offsets[-1]) for name, form in self.forms.items()}
        args, kwargs = one_segment.with_arguments(self.args, self.kwargs, whole)
        with _Following(offsets, self.offsets[-1], trace) as mode:
            out = type(self.block).forward(self.block, *args, **kwargs)
        if next(mode.steps, None):
            raise _UnprovenError
        return out
