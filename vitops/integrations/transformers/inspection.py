"""What we know of a module from its class: whether its code is its library's, and whether it mixes tokens."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import nn

from vitops._internals import transformers as internals
from vitops.integrations import overrides
from vitops.integrations.source import is_library_code

# The layers of torch that are found in towers. Others, such as a softmax or a batch norm, may mix tokens.
_FOR_EACH_TOKEN = (
    *(nn.Linear, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity),
    *(nn.GELU, nn.SiLU, nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
)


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


def is_recording() -> bool:
    """Whether transformers may be recording hidden states or other outputs in this pass."""
    collector = internals.collector_if_loaded()
    return collector is None or bool(collector.get())
