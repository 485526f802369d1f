"""Which backend a call gets, and why each other one does not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vitops.kernels.calls import Call
from vitops.kernels.choice import registry


@dataclass(frozen=True)
class Explanation:
    backend: str | None  # None if the forced backend declines, so that the call would raise
    reasons: dict[str, str]  # for every other backend

    def __str__(self) -> str:
        lines = [f"backend: {self.backend or 'none, the call would raise'}"]
        return "\n".join(lines + [f"  {name}: {reason}" for name, reason in self.reasons.items()])


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which backend the first attention or rotary kernel of `function(*args, **kwargs)` gets.

    `function` is an op, its wrapper, or anything that calls one, such as a patched tower. It runs up to
    that kernel and no further, so autocast and `use_backend` count as they would in the real call.
    """
    if not callable(function):
        raise TypeError(f"explain takes a function first, as in explain(vitops.rotary, x, cos, sin), got {function!r}")
    try:
        with registry.dry_run():
            function(*args, **kwargs)
    except registry.Chosen as chosen:
        return _explain_call(chosen.call)
    raise ValueError("the function reached no vitops kernel: it calls no attention or rotary op on real tensors")


def _explain_call(call: Call | str) -> Explanation:
    if isinstance(call, str):
        others = (each.name for each in registry.backends() if each.name != call)
        return Explanation(call, dict.fromkeys(others, f"would compose it, and {call} has a kernel for it"))
    forced = registry.forced_for(call)
    try:
        winner = registry.choose(call).name
    except registry.BackendDeclinedError:
        winner = None
    outranked = f"use_backend forces {forced.name}" if forced else f"could run it, but {winner} comes first"
    reasons = {
        backend.name: registry.why_not_default(backend, call) or outranked
        for backend in registry.backends()
        if backend.name != winner
    }
    return Explanation(winner, reasons)
