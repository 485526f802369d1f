"""What a module's `forward` may call, read from its code without running it."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

_MAX_DEPTH = 4
# We know the habits of these: their blocks pass on the offsets and tables that they are given.
LIBRARIES = ("transformers.", "torch.", "peft.", "kernels.", "vitops.integrations.int8.")
_NO_VALUES = {"dtype", "device", "shape", "size", "ndim", "requires_grad"}


@lru_cache(maxsize=1024)
def is_library_code(function: Callable[..., Any]) -> bool:
    # This goes by its globals, since a wrapper takes on the `__module__` of what it wraps.
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(LIBRARIES):
        return False
    return not hasattr(function, "__wrapped__") or is_library_code(function.__wrapped__)


def forwards(kind: type) -> list[Any]:
    """The `forward` of the class and of each of its bases, without their decorators."""
    return [inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base)]


def names_reached(kind: type, attributes: Mapping[str, Any]) -> set[str]:
    """Every name in `forward` and in the functions that it names. `attributes` are those of an instance."""
    return _reach(kind, attributes)[0]


def functions_reached(kind: type) -> set[FunctionType]:
    return _reach(kind, {})[1]


@lru_cache(maxsize=1024)
def children_whose_weight_is_read(kind: type) -> frozenset[str]:
    """Each `name` for which that code holds `.name.weight`, other than to ask for its type or its shape."""
    found = set()
    for function in functions_reached(kind):
        steps = [each for each in dis.get_instructions(function) if each.opname != "EXTENDED_ARG"]
        reads = [each.argval if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for each in steps]
        for index, (child, name, use) in enumerate(zip(reads, reads[1:], reads[2:], strict=False)):
            is_type_test = any(each.argval == "isinstance" for each in steps[max(index - 2, 0) : index])
            if child and name == "weight" and use not in _NO_VALUES and not is_type_test:
                found.add(child)
    return frozenset(found)


def shared_variables(kind: type) -> set[tuple[Any, str]]:
    """The globals and class attributes that a user's own code in `forward` names, each as its owner and its name."""
    found: set[tuple[Any, str]] = set()
    for function in (each for each in functions_reached(kind) if not is_library_code(each)):
        home, names = sys.modules.get(function.__globals__.get("__name__", "")), set(names_in(function.__code__))
        used = {each.argval for each in dis.get_instructions(function) if each.opname.endswith("_GLOBAL")}
        classes = [each for name in used if isinstance(each := function.__globals__.get(name), type)]
        found |= {(home, name) for name in used if hasattr(home, name)}
        found |= {(owner, name) for owner in (*kind.__mro__, *classes) for name in names & vars(owner).keys()}
    return found


def _reach(kind: type, attributes: Mapping[str, Any]) -> tuple[set[str], set[FunctionType]]:
    names: set[str] = set()
    seen: set[FunctionType] = set()
    functions = forwards(kind)
    for _ in range(_MAX_DEPTH):
        reached = []
        for function in {each for each in functions if isinstance(each, FunctionType)} - seen:
            seen.add(function)
            own = set(names_in(function.__code__))
            scopes = [attributes, *map(vars, kind.__mro__), function.__globals__]
            scopes += [vars(each) for name in own if _is_searched(each := function.__globals__.get(name))]
            reached += [_function(scope[name]) for scope in scopes for name in own if name in scope]
            reached += [_function(each) for each in _closed_over(function)]  # A wrapper holds what it wraps so.
            names |= own
        names |= {each.__name__ for each in reached if inspect.isroutine(each) and hasattr(each, "__name__")}
        functions = [each for each in reached if isinstance(each, FunctionType) and _is_followed(each.__module__)]
    return names, seen


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents


def names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames)
    for inner in code.co_consts:
        yield from names_in(inner) if isinstance(inner, CodeType) else ()


def _function(value: Any) -> Any:
    """The function behind a method, a partial, a decorator or an object that can be called."""
    if not (callable(value) or isinstance(value, classmethod)) or isinstance(value, nn.Module | type):
        return None
    value = inspect.unwrap(getattr(value, "__func__", getattr(value, "func", value)))
    return value if inspect.isroutine(value) else type(value).__call__


def _is_followed(module_name: str | None) -> bool:
    """A call into these is known by its name, and how they carry it out says nothing of the caller."""
    return (module_name or "").partition(".")[0] not in ("torch", "vitops", "flash_attn")


def _is_searched(value: Any) -> bool:
    return isinstance(value, ModuleType) and _is_followed(value.__name__)
