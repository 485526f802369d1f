"""A call's arguments, however the caller gave them. `inspect`'s own binding is slow, and cannot be traced."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]


def positional_names(method: Callable[..., Any]) -> tuple[str, ...]:
    _, *parameters = inspect.signature(method).parameters.values()
    return tuple(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)


def bind(names: tuple[str, ...], args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
    """The arguments by name. It is None if they do not fit `names`, or lack the first."""
    # Dynamo in torch 2.9 takes `zip(strict=False)` for strict.
    arguments = {name: args[index] for index, name in enumerate(names[: len(args)])} | kwargs
    return arguments if len(arguments) == len(args) + len(kwargs) and names and names[0] in arguments else None


def first_tensor(args: tuple[Any, ...], kwargs: Arguments) -> Tensor | None:
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            return each
    return None


def map_tensors(function: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    """Apply `function` to each tensor of a tower's outputs, and keep their structure."""
    if isinstance(outputs, Tensor):
        return function(outputs)
    if isinstance(outputs, (tuple, list)):  # Dynamo in torch 2.9 cannot trace a union of types.
        return type(outputs)([map_tensors(function, each) for each in outputs])
    if outputs is None:
        return None
    return model_output(type(outputs), {name: map_tensors(function, each) for name, each in outputs.items()})


def model_output(kind: type, values: Arguments) -> Any:
    """One with its values in this order. Its class has another where transformers adds hidden states last."""
    if torch.compiler.is_dynamo_compiling():
        return kind(**values)
    # transformers adds what it records, such as router logits, even where the class has no field for it.
    fields = getattr(kind, "__dataclass_fields__", values)
    outputs = kind(**{name: value for name, value in values.items() if name in fields})
    if list(outputs) != list(values):
        for name in (name for name, value in values.items() if value is not None):
            outputs[name] = values[name]
            outputs.move_to_end(name)
    return outputs


def tensors_of(outputs: Any) -> list[Tensor]:
    """In the order of `map_tensors`."""
    if isinstance(outputs, Tensor) or outputs is None:
        return [] if outputs is None else [outputs]
    values = outputs if isinstance(outputs, (tuple, list)) else outputs.values()
    return [x for each in values for x in tensors_of(each)]


def is_set(value: Any) -> bool:
    return value is not None and value is not False
