"""Replace methods on one module instance, keep records on it, and put it back as it was.

An override is `partial(function, module, state)` in the instance's `__dict__`. That form survives deepcopy, pickle and
fullgraph tracing; a closure, a bound method or a swapped class each fails one of them.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

from torch import nn

from vitops._internals.transformers import BENEATH_DEVICE_HOOK

_PREFIX = "vitops:"  # Records are kept under names that no attribute can have.
_AS_STOCK = object()


class _Method(partial[Any]):
    """Trainers and exporters read `forward` as a bound method, so this one answers as stock's would."""

    name: str

    def __getattr__(self, attribute: str) -> Any:
        if not attribute.startswith("__"):
            raise AttributeError(attribute)
        module = self.args[0]
        stock = getattr(type(module), self.name).__get__(module)
        if attribute == "__signature__":
            return inspect.signature(stock)
        if attribute != "__func__":
            return stock if attribute == "__wrapped__" else getattr(stock, attribute)

        @wraps(stock.__func__)
        def unbound(owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs) if owner is module else stock.__func__(owner, *args, **kwargs)

        return unbound

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle comes here only if a wrapper of the user's holds the method."""
        module = self.args[0]
        is_saved = getattr(vars(module), "is_saved", False)
        return (_method, (self.func, *self.args, self.name)) if is_saved else (getattr, (module, self.name))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Method":
        return _method(self.func, *copy.deepcopy(self.args, memo), self.name)  # type: ignore[call-arg]


def _method(function: Callable[..., Any], module: nn.Module, state: Any, name: str) -> _Method:
    method = _Method(function, module, state)
    method.name = name
    return method


class _Attributes(dict[str, Any]):
    """A patched module's `__dict__`. A lookup finds what we put there, and whoever copies the dict does not.

    Such a copy, as in `copy.copy`, a replica or a subclass that takes a layer over, would call the original's code.
    """

    module: nn.Module
    is_saved = True  # If this is false, a pickle holds the stock module.

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def __len__(self) -> int:
        return len(self.copy())

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def copy(self) -> "_State":
        return _State(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self.copy()),)


class _State(dict[str, Any]):
    """The stock attributes, as `__getstate__` gives them. Only a deep copy or a pickle of this brings ours back."""

    def __init__(self, attributes: _Attributes) -> None:
        self._module, self._is_saved = attributes.module, attributes.is_saved
        self._ours = {name: each for name, each in dict.items(attributes) if is_ours(each) or name.startswith(_PREFIX)}
        super().__init__((name, each) for name, each in dict.items(attributes) if name not in self._ours)
        if BENEATH_DEVICE_HOOK in self._ours:
            self[BENEATH_DEVICE_HOOK] = type(self._module).forward.__get__(self._module)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return (_patched_state, (self._module, self | self._ours)) if self._is_saved else (dict, (dict(self),))

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        if id(_AS_STOCK) in memo:
            return copy.deepcopy(dict(self), memo)
        return _patched_state(*copy.deepcopy((self._module, self | self._ours), memo), self._is_saved)  # type: ignore[call-arg, misc]


def _patched_state(module: nn.Module, state: dict[str, Any], is_saved: bool = True) -> dict[str, Any]:
    _attributes_of(module).is_saved = is_saved
    return state


def _attributes_of(module: nn.Module) -> Any:
    if type(vars(module)) is not _Attributes:
        attributes = _Attributes(vars(module))
        attributes.module = module
        object.__setattr__(module, "__dict__", attributes)
    return vars(module)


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
    attributes = _attributes_of(module)
    attributes[_slot(module, name)] = _method(function, module, state, name)
    attributes["__prepare_scriptable__"] = partial(_for_torchscript, module)


def keep(module: nn.Module, record: object) -> None:
    """A module keeps one record of each class."""
    _attributes_of(module)[_PREFIX + type(record).__name__] = record


def kept(module: nn.Module, kind: type) -> Any:
    return vars(module).get(_PREFIX + kind.__name__)


def restore(module: nn.Module) -> None:
    if type(vars(module)) is _Attributes:
        object.__setattr__(module, "__dict__", dict(vars(module).copy()))


def save_with_pickles(module: nn.Module, is_saved: bool) -> None:
    if type(attributes := vars(module)) is _Attributes:
        attributes.is_saved = is_saved


def stock_copy(module: nn.Module, stand_ins: dict[int, Any]) -> Any:
    """A deep copy with no override, in which each object whose id is in `stand_ins` is replaced."""
    return copy.deepcopy(module, stand_ins | {id(_AS_STOCK): _AS_STOCK})


def _for_torchscript(module: Any) -> Any:
    """`torch.jit.script` compiles the source of `forward`, so the module goes back to its own."""
    restore(module)
    return module.__prepare_scriptable__() if hasattr(module, "__prepare_scriptable__") else module
