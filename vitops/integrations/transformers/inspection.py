"""Whether a module runs only its library's code, whose habits we know, or also a user's."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops.integrations import overrides

# The blocks of these libraries pass on the offsets and tables that they are given.
_LIBRARIES = ("transformers.", "torch.", "peft.", "kernels.", "vitops.integrations.int8.")
# These are the layers of torch that are found in towers. Others, such as a softmax or a batch norm, may mix tokens.
_FOR_EACH_TOKEN = (
    *(nn.Linear, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity),
    *(nn.GELU, nn.SiLU, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
)


def attention_functions() -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS


@lru_cache(maxsize=1024)
def is_library_code(function: Callable[..., Any]) -> bool:
    # This goes by its globals, since a wrapper takes on the `__module__` of what it wraps.
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
        return False
    return not hasattr(function, "__wrapped__") or is_library_code(function.__wrapped__)


def has_stock_forward(module: nn.Module) -> bool:
    """Whether its `forward` is its library's, or ours in place of that."""
    return is_library_code(type(module).forward) and not overrides.has_foreign_forward(module)


def treats_tokens_alike(module: nn.Module) -> bool:
    """Whether the module itself is known not to tell where a token stands, or which others there are."""
    kind: Any = type(module)
    if kind.__name__.endswith("DropPath") and getattr(module, "drop_prob", True):  # It drops whole rows.
        return False
    return _is_for_each_token(kind, kind.forward) and not overrides.has_foreign_forward(module)


@lru_cache(maxsize=1024)
def _is_for_each_token(kind: type, forward: Callable[..., Any]) -> bool:
    is_torch_layer = forward.__module__.startswith("torch.nn.modules.") and forward is not nn.Module.forward
    return is_library_code(forward) and (not is_torch_layer or issubclass(kind, _FOR_EACH_TOKEN))


def has_stock_methods(module: nn.Module) -> bool:
    """Whether the helpers that `forward` may call are its library's too."""
    kind = type(module)
    for name, value in vars(module).items():
        if callable(value) and not overrides.is_ours(value) and name != "forward" and hasattr(kind, name):
            return False
    functions = [getattr(each, "__func__", each) for each in vars(kind).values()]
    return all(is_library_code(each) for each in functions if inspect.isfunction(each))


def is_recording() -> bool:
    """Whether transformers may be recording hidden states or other outputs in this pass."""
    collector = internals.collector_if_loaded()
    return collector is None or bool(collector.get())


def has_foreign_hooks(*modules: nn.Module) -> bool:
    return not all(map(internals.is_output_hook, torch_internals.hooks_of(*modules)))


def are_unobserved(*modules: nn.Module) -> bool:
    """Whether no code of a user's can see or change what these modules are given and return."""
    are_stock = all(map(is_library_code, {type(each).forward for each in modules}))
    replaced = [each for each in modules if "forward" in each.__dict__ and not overrides.is_ours(each.forward)]
    is_replaced = any(
        overrides.has_foreign_forward(each) or (has_device_hook(each) and not internals.only_moves_tensors(each))
        for each in replaced
    )
    return are_stock and not is_replaced and not has_foreign_hooks(*modules)


def has_device_hook(module: nn.Module) -> bool:
    return internals.BENEATH_DEVICE_HOOK in vars(module)
