"""Backends that other packages offer through the `vitops.backends` entry point."""

from collections.abc import Container
from importlib.metadata import EntryPoint, entry_points
from typing import NoReturn

from vitops.kernels.backend import Backend


def installed() -> list[EntryPoint]:
    """Each names a function of no arguments that calls `register_backend`."""
    return sorted(entry_points(group="vitops.backends"), key=lambda plugin: plugin.name)


def failed(plugin: EntryPoint, error: Exception, taken: Container[str]) -> Backend:
    """What stands in for a plugin that raised: a backend that is unavailable, and says why."""
    reason = f"its plugin {plugin.value} failed to load: {type(error).__name__}: {error}"
    name = f"{plugin.name} ({plugin.value})" if plugin.name in taken else plugin.name

    def kernel(call: object) -> NoReturn:
        raise RuntimeError(reason)

    # It claims every kernel, so that forcing it raises and does not quietly fall to the default.
    return Backend(name, -1, attention=kernel, attention_backward=kernel, rotary=kernel, unavailable=lambda: reason)
