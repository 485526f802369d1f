"""Whether a module runs only its library's code, whose habits we know, or also a user's."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops.integrations.transformers import overrides

# Their blocks pass on the offsets and tables that they are given.
_LIBRARIES = ("transformers.", "torch.", "peft.", "kernels.")
# Of torch's own layers, those that are found in towers. Others, such as a softmax or a batch norm, may mix tokens.
_FOR_EACH_TOKEN = (
    *(nn.Linear, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity),
    *(nn.GELU, nn.SiLU, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
)


def attention_functions() -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS


@lru_cache(maxsize=1024)
def is_library_code(function: Callable[..., Any]) -> bool:
    # By its globals: a wrapper takes on the `__module__` of what it wraps.
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
        return False
    return not hasattr(function, "__wrapped__") or is_library_code(function.__wrapped__)


def has_stock_forward(module: nn.Module) -> bool:
    """Its library's, or ours in place of that."""
    return is_library_code(type(module).forward) and not overrides.has_foreign_forward(module)


def treats_tokens_alike(module: nn.Module) -> bool:
    """Whether it is known not to tell where a token stands, or which others there are. Ask its children too."""
    if type(module).__name__.endswith("DropPath") and getattr(module, "drop_prob", True):  # it drops whole rows
        return False
    is_torch_layer = type(module).forward.__module__.startswith("torch.nn.modules.")
    return has_stock_forward(module) and (
        not is_torch_layer or isinstance(module, _FOR_EACH_TOKEN) or _has_no_forward(module)
    )


def _has_no_forward(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


def has_stock_methods(module: nn.Module) -> bool:
    """Also the helpers that `forward` may call."""
    kind = type(module)
    for name, value in vars(module).items():
        if callable(value) and not overrides.is_ours(value) and name != "forward" and hasattr(kind, name):
            return False
    functions = [getattr(each, "__func__", each) for each in vars(kind).values()]
    return all(is_library_code(each) for each in functions if inspect.isfunction(each))


def has_foreign_hooks(module: nn.Module) -> bool:
    hooks = torch_internals.hooks_of(module)
    return bool(hooks) and not all(map(internals.is_output_hook, hooks))


def is_unobserved(module: nn.Module) -> bool:
    """Whether no code of a user's can see or change what this module is given and returns."""
    is_hooked = internals.BENEATH_DEVICE_HOOK in vars(module) or has_foreign_hooks(module)
    return not is_hooked and has_stock_forward(module)
