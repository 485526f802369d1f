"""Whether a module runs only its library's code, whose habits we know, or also a user's."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops.integrations.transformers import overrides

# Their layers treat each token alike, and their blocks pass on the offsets and tables that they are given.
_LIBRARIES = ("transformers.", "torch.", "peft.")


@lru_cache(maxsize=1024)
def is_library_code(function: Callable[..., Any]) -> bool:
    # By its globals: a wrapper takes on the `__module__` of what it wraps.
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
        return False
    return not hasattr(function, "__wrapped__") or is_library_code(function.__wrapped__)


def has_stock_forward(module: nn.Module) -> bool:
    """Its library's, or ours in place of that."""
    return is_library_code(type(module).forward) and not overrides.has_foreign_forward(module)


def has_stock_methods(module: nn.Module) -> bool:
    """Also the helpers that `forward` may call."""
    kind = type(module)
    for name, value in vars(module).items():
        if callable(value) and not overrides.is_ours(value) and name != "forward" and hasattr(kind, name):
            return False
    return all(is_library_code(each) for each in vars(kind).values() if inspect.isfunction(each))


def has_foreign_hooks(module: nn.Module) -> bool:
    hooks = torch_internals.hooks_of(module)
    return bool(hooks) and not all(map(internals.is_output_hook, hooks))


def is_unobserved(module: nn.Module) -> bool:
    """Whether no code of a user's can see or change what this module is given and returns."""
    is_hooked = internals.BENEATH_DEVICE_HOOK in vars(module) or has_foreign_hooks(module)
    return not is_hooked and has_stock_forward(module)
