"""Replace methods on one module instance, and put them back.

An override is `partial(function, module, ...)` in the instance's `__dict__`. That form survives deepcopy,
pickle and fullgraph tracing; a closure, a bound method or a swapped class each fails one of them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

# accelerate's device hooks take over `forward` and call what they found there under this name.
_BENEATH_DEVICE_HOOK = "_old_forward"


def is_ours(value: object) -> bool:
    return isinstance(value, partial) and getattr(value.func, "__module__", "").startswith(__package__)


def _slot(module: nn.Module, name: str) -> str:
    return _BENEATH_DEVICE_HOOK if name == "forward" and _BENEATH_DEVICE_HOOK in vars(module) else name


def is_overridden(module: nn.Module, name: str) -> bool:
    return is_ours(vars(module).get(_slot(module, name)))


def has_foreign_override(module: nn.Module, name: str) -> bool:
    """Whether something else has already replaced this method on the instance."""
    value = vars(module).get(_slot(module, name))
    is_stock = value is None or getattr(value, "__func__", None) is getattr(type(module), name)
    return not is_stock and not is_ours(value)


def override(module: nn.Module, name: str, function: Callable[..., Any], *args: Any) -> partial[Any]:
    """Make `module.name(...)` call `function(module, *args, ...)`."""
    method = vars(module)[_slot(module, name)] = partial(function, module, *args)
    vars(module)["_replicate_for_data_parallel"] = partial(_replicate, module)
    return method


def restore(module: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if is_ours(value):
            del vars(module)[name]
            if name == _BENEATH_DEVICE_HOOK:
                vars(module)[name] = type(module).forward.__get__(module)


def _replicate(module: nn.Module) -> nn.Module:
    """A replica copies `__dict__`, so left alone its overrides would run on the original's weights."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    for name, value in vars(module).items():
        if is_ours(value):
            vars(replica)[name] = partial(value.func, replica, *value.args[1:])
    return replica
