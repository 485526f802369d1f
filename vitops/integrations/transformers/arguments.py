"""A call's arguments by name, however the caller gave them. `inspect`'s own binding is slow, and cannot be traced."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

Arguments = dict[str, Any]


def positional_names(method: Callable[..., Any]) -> tuple[str, ...]:
    _, *parameters = inspect.signature(method).parameters.values()
    return tuple(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)


def bind(names: tuple[str, ...], args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
    """None if they do not fit `names`, or lack the first."""
    # Not `zip`: Dynamo in torch 2.9 takes `strict=False` for true.
    arguments = {name: args[index] for index, name in enumerate(names[: len(args)])} | kwargs
    return arguments if len(arguments) == len(args) + len(kwargs) and names and names[0] in arguments else None


def map_tensors(function: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    """Over a tower's outputs, in the same structure."""
    if isinstance(outputs, Tensor):
        return function(outputs)
    if isinstance(outputs, (tuple, list)):  # Dynamo in torch 2.9 cannot trace a union
        return type(outputs)([map_tensors(function, each) for each in outputs])
    if outputs is None:
        return None
    return type(outputs)(**{name: map_tensors(function, each) for name, each in outputs.items()})


def is_set(value: Any) -> bool:
    return value is not None and value is not False
