"""A rewrite computes what some library code would have, so it holds only while that code is what was proven."""

import inspect
import sys
from collections.abc import Iterator
from itertools import repeat
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import torch
from torch import nn

from vitops._internals.private import closure_of
from vitops._internals.torch import guard_identity
from vitops.integrations import overrides
from vitops.integrations.source import LIBRARIES, is_library_code, names_in
from vitops.integrations.watching import FUNCTION_MODES, as_in_the_forward_pass, why_watched

Path = tuple[str, str]  # the name of a module, or "Tensor", and a function's in it

# Loaders and other vendors' devices wrap these to choose a device, which changes no value.
_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")
_MOVES = ("cpu", "cuda", "to", "type")
_OPERATORS = tuple(f"__{name}__" for name in ("add", "sub", "mul", "truediv", "matmul", "neg", "getitem"))
_HELPERS = {*sys.stdlib_module_names, "einops", "numpy"}

_latest: dict[tuple[Any, ...], "Rewrite"] = {}


def replaced(name: str) -> str:
    return f"{name} has been replaced: put it back, and call vitops.patch again"


def rewrite_of(kind: type | None, *paths: Path) -> "Rewrite":
    """For the `forward` of `kind` and these functions, as they are now. Blocks share a graph only if they share it."""
    found = _latest.get((kind, paths))
    if found is None or not found.is_current():
        found = _latest[kind, paths] = Rewrite(kind, paths)
    return found


class Rewrite:
    """Every function and method that the code names, each as the object that stood there when it was patched."""

    def __init__(self, kind: type | None, paths: tuple[Path, ...]) -> None:
        self._kind, self._roots = kind, paths
        reached: dict[tuple[Any, str], Any] = {}
        waiting = [(_scope(home), name) for home, name in paths] + ([(kind, "forward")] if kind else [])
        for scope, name in waiting:  # The list grows as we go.
            if (scope, name) not in reached:
                reached[scope, name] = getattr(scope, name)
                waiting += _named_by(reached[scope, name], scope, kind)
        self.methods = tuple((name, each) for (scope, name), each in reached.items() if scope is kind)
        self.paths = tuple((scope.__name__, name) for scope, name in reached if scope is not kind)
        self._scopes, self._names = [_scope(home) for home, _ in self.paths], [name for _, name in self.paths]
        self._functions = self._now()
        self._foreign = next(
            (f"{s.__name__}.{name}" for (s, name), each in reached.items() if not _is_stock(each)), None
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return rewrite_of, (self._kind, *self._roots)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rewrite":
        return self

    def is_current(self) -> bool:
        return self._now() == self._functions and all(getattr(self._kind, n, None) is each for n, each in self.methods)

    def why_not(self, module: Any) -> str | None:
        """Why `module` must run stock's code in this call. Dynamo can trace this, and then guards on the answer."""
        cause = self.why_changed(module) or self.why_replaced() or why_watched(FUNCTION_MODES)
        return as_in_the_forward_pass(self, cause)

    def why_changed(self, module: Any) -> str | None:
        """A method that the module has from another class, or from the instance."""
        for name, method in self.methods:
            is_shadowed = name != "forward" and name in module.__dict__ and not overrides.is_ours(getattr(module, name))
            if is_shadowed or getattr(type(module), name, None) is not method:
                return replaced(f"{type(module).__name__}.{name}")
        return None

    def why_replaced(self) -> str | None:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo does not guard an `is` between functions that torch.jit has wrapped, and 2.9 cannot trace it.
            for home, name in self.paths:
                guard_identity(getattr(_scope(home), name, None))
        return self._why_replaced()

    @torch.compiler.assume_constant_result
    def _why_replaced(self) -> str | None:
        if (now := self._now()) == self._functions:
            return self._foreign and replaced(self._foreign)
        changed = (path for path, new, old in zip(self.paths, now, self._functions, strict=True) if new is not old)
        return replaced(".".join(next(changed)))

    def _now(self) -> list[Any]:
        return list(map(getattr, self._scopes, self._names, repeat(None)))


def _scope(home: str) -> Any:
    return torch.Tensor if home == "Tensor" else sys.modules[home]


def _named_by(value: Any, scope: Any, kind: type | None) -> Iterator[tuple[Any, str]]:
    """Each function that the code of `value` names, as the module or class that holds it, and its name there."""
    if isinstance(value, nn.Module):  # transformers turns a function into a module if a kernel may stand in for it.
        value = closure_of(type(value).forward).get("func")
    function = inspect.unwrap(value)
    if not isinstance(function, FunctionType) or not is_library_code(function):
        return
    if scope is not kind and function.__globals__["__name__"].startswith("torch."):
        return
    names = sorted(name for name in set(names_in(function.__code__)) if not name.startswith("__"))
    if scope is kind:
        yield from ((kind, n) for n in names if _is_function(getattr(kind, n, None)) and not hasattr(nn.Module, n))
    yield from ((torch.Tensor, n) for n in names if _is_function(getattr(torch.Tensor, n, None)) and n not in _MOVES)
    yield from ((torch.Tensor, name) for name in _OPERATORS)
    modules = [sys.modules[function.__globals__["__name__"]]]
    for module in modules:  # The list grows as we go, from `torch` to `torch.nn.functional`.
        for name in names:
            found = vars(module).get(name)
            if isinstance(found, ModuleType) and found not in modules and sys.modules.get(found.__name__) is found:
                modules.append(found)
            elif _is_function(found) and not (module is torch and name.startswith(_FACTORIES)):
                yield module, name


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | ModuleType)


def _is_stock(value: Any) -> bool:
    function = getattr(value, "__func__", value)
    if not isinstance(function, FunctionType):
        if hasattr(value, "cache_info"):
            return _is_stock(value.__wrapped__)
        is_builtin = isinstance(value, BuiltinFunctionType | MethodDescriptorType | WrapperDescriptorType)
        return is_builtin or type(value).__module__.startswith(LIBRARIES)
    if function.__globals__.get("__name__", "").partition(".")[0] in _HELPERS:  # It may be a decorator.
        return not hasattr(function, "__wrapped__") or _is_stock(function.__wrapped__)
    return is_library_code(function)
