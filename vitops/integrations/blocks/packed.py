"""When a block that is handed offsets runs on one segment: only along calls that a proof has covered."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals.torch import modules_inside
from vitops.integrations import overrides, watching
from vitops.integrations.arguments import Arguments
from vitops.integrations.attention import call
from vitops.integrations.blocks import one_segment
from vitops.integrations.blocks.compiler import Compiler
from vitops.integrations.blocks.one_segment import Form, Name
from vitops.integrations.blocks.proof import CheckedCut, Failure, Trace, prove, random_state, step_of
from vitops.integrations.records import Account
from vitops.integrations.rewrites import replaced

_MAX_PROOFS = 8  # for one block in one mode
# Each of these would see one segment where stock has several.
_WATCHERS = watching.ANY_MODE | watching.HOOKS | watching.RECORDING | watching.OFFLOADING

Ran = tuple[Any, str | None]  # an output, and why no graph gave it


class Traces(dict[Hashable, tuple[Trace, ...]]):
    """The proven traces that the blocks of one class share. A copy proves them anew."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, ()


@dataclass
class _Verdict:
    """On one block in one mode."""

    failures: dict[tuple[Name, ...], Failure] = field(default_factory=dict)  # by the arguments that spell the cuts
    final: Failure | None = None  # Nothing that the block is handed will do.
    proofs: int = 0


class _UnprovenError(BaseException):
    """It passes through the block's own code, which may catch any `Exception`."""


class _Following(CheckedCut):
    """It stops the block before any call that leaves the proven traces."""

    def __init__(self, offsets: Tensor, tokens: int, traces: tuple[Trace, ...]) -> None:
        super().__init__(offsets, tokens)
        self._traces, self._count = traces, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if step := step_of(func, args, kwargs):
            self.follow(step)
        if func is not call.SDPA:
            return func(*args, **(kwargs or {}))
        if self.why_not(args, kwargs or {}):
            raise _UnprovenError
        return self.attend(call.Sdpa(*args, **(kwargs or {})))

    def follow(self, step: Hashable) -> None:
        """None is the step after the last."""
        at, self._count = self._count, self._count + 1
        self._traces = tuple(each for each in self._traces if (each[at] if at < len(each) else None) == step)
        if not self._traces:
            raise _UnprovenError


class Packed:
    """What is known of one block."""

    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._verdicts: dict[Hashable, _Verdict] = {}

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
        modes = block.training, torch.is_grad_enabled()
        verdict = self._verdicts.setdefault((names, modes), _Verdict())
        # A checkpoint's recomputation must save what its forward pass saved, and so repeats each attempt of that.
        known = verdict.final, dict(verdict.failures), dict(self._traces), _why_watched(block)
        failure, failures, traces, watcher = watching.as_in_the_forward_pass(verdict, known)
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
                if tuple(forms) not in failures:
                    attempt = _Attempt(block, args, kwargs, forms, first, list(offsets), verdict)
                    key = *forms, modes
                    if ran := attempt.run(compiler, traces.get(key, ()), partial(self._share, key)):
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

    def _share(self, key: Hashable, trace: Trace) -> None:
        if trace not in self._traces.get(key, ()):
            self._traces[key] = *self._traces.get(key, ())[-255:], trace


def _why_watched(block: nn.Module) -> str | None:
    inside = modules_inside(block)
    for module in inside:  # A copy would still call the original.
        if "forward" in module.__dict__ and overrides.has_foreign_forward(module):
            return replaced(f"{type(module).__name__}.forward")
    return watching.why_watched(_WATCHERS, inside)


@dataclass
class _Attempt:
    """One call of a block, with these of its arguments taken for its segments."""

    block: nn.Module
    args: tuple[Any, ...]
    kwargs: Arguments
    forms: dict[Name, Form]
    first: Name  # the argument that holds the tokens
    offsets: list[int]
    verdict: _Verdict

    def run(self, compiler: Compiler | None, traces: tuple[Trace, ...], share: Callable[[Trace], None]) -> Ran | None:
        x = self.args[self.first] if isinstance(self.first, int) else self.kwargs[self.first]
        offsets = one_segment.for_our_op(self.offsets, x.device)
        restore = random_state(x) if self.block.training else lambda: None

        def proved() -> Trace:
            self.verdict.proofs += 1
            found = prove(self.block, self.args, self.kwargs, self.forms)
            if self.verdict.proofs > _MAX_PROOFS and not isinstance(found, Failure):
                found = Failure("its calls keep changing: give it numbers that change as tensors", True)
            if isinstance(found, Failure):
                self.verdict.failures[tuple(self.forms)] = found
                raise _UnprovenError
            share(found)
            return found

        def along(proven: tuple[Trace, ...]) -> Any:
            whole = {name: form.whole(self.offsets[-1]) for name, form in self.forms.items()}
            args, kwargs = one_segment.with_arguments(self.args, self.kwargs, whole)
            with _Following(offsets, self.offsets[-1], proven) as mode:
                out = type(self.block).forward(self.block, *args, **kwargs)
            mode.follow(None)
            return out

        def uncompiled() -> tuple[Any, None]:
            try:
                if traces:
                    return along(traces), None
            except _UnprovenError:
                restore()
            return along((proved(),)), None

        try:
            if compiler is None:
                return uncompiled()
            args, kwargs = one_segment.with_arguments(self.args, self.kwargs, self.forms)
            kwargs |= {"_offsets": offsets, "_first": self.first}
            # Dynamo's guards tell when a block leaves the calls that a graph holds, so each graph needs one proof.
            (out, is_right), cause = compiler.run(self.block, args, kwargs, uncompiled, one_segment.in_a_graph, proved)
            if is_right is None or is_right:
                return out, cause
            restore()
            proved()
        except _UnprovenError:
            restore()
        return None
