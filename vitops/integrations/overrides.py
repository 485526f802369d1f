"""Replace methods on one module instance, and put them back.

An override is `partial(function, module, ...)` in the instance's `__dict__`. That form survives deepcopy,
pickle and fullgraph tracing; a closure, a bound method or a swapped class each fails one of them.
"""

import copyreg
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from vitops._internals.torch import REPLICATE
from vitops._internals.transformers import BENEATH_DEVICE_HOOK


def is_ours(value: object) -> bool:
    return isinstance(value, partial) and getattr(value.func, "__module__", "").startswith(__package__)


def _slot(module: nn.Module, name: str = "forward") -> str:
    return BENEATH_DEVICE_HOOK if name == "forward" and BENEATH_DEVICE_HOOK in vars(module) else name


def state_of(module: nn.Module) -> Any:
    """The state that our `forward` on this module is given, or None if it has none."""
    value: Any = vars(module).get(_slot(module))
    return value.args[1] if is_ours(value) else None


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something else has replaced `forward` on the instance."""
    value = vars(module).get(_slot(module))
    return value is not None and not is_ours(value) and getattr(value, "__func__", None) is not type(module).forward


def override(module: nn.Module, function: Callable[..., Any], state: Any, name: str = "forward") -> None:
    """Make `module.name(...)` call `function(module, state, ...)`."""
    method = partial(function, module, state)
    # Trainers and exporters read `forward`'s signature. Annotations are left out: not all of them pickle.
    _, *stock = inspect.signature(getattr(type(module), name)).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in stock]
    method.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
    vars(module)[_slot(module, name)] = method
    vars(module)[REPLICATE] = partial(_replicate, module)
    vars(module)["__reduce_ex__"] = partial(_reduce, module)
    vars(module)["__prepare_scriptable__"] = partial(_for_torchscript, module)


def restore(module: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if is_ours(value):
            del vars(module)[name]
            if name == BENEATH_DEVICE_HOOK:
                vars(module)[name] = type(module).forward.__get__(module)


def _for_torchscript(module: Any) -> Any:
    """`torch.jit.script` compiles the source of `forward`, so the module goes back to its own."""
    restore(module)
    return module.__prepare_scriptable__() if hasattr(module, "__prepare_scriptable__") else module


def _replicate(module: nn.Module) -> nn.Module:
    """A replica copies `__dict__`, so left alone its overrides would run on the original's weights."""
    replica: nn.Module = getattr(type(module), REPLICATE)(module)
    for name, value in vars(module).items():
        if is_ours(value):
            vars(replica)[name] = partial(value.func, replica, *value.args[1:])
    return replica


def _reduce(module: nn.Module, protocol: int) -> Any:
    """A shallow copy shares `__dict__`'s values too, so it is made without the overrides."""
    reduced: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    constructor, *rest = reduced
    return _blank if constructor is copyreg.__newobj__ else constructor, *rest  # type: ignore[attr-defined]


def _blank(kind: type[nn.Module]) -> nn.Module:
    module = kind.__new__(kind)
    vars(module)["__setstate__"] = partial(_set_state, module)
    return module


def _set_state(module: nn.Module, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    if any(is_ours(value) and value.args and value.args[0] is not module for value in state.values()):
        restore(module)
