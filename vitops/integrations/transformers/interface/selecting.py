"""`patch(attention_only=True)`: each attention module gets a config of its own, which names our function."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vitops._internals import transformers as internals
from vitops.integrations.transformers.interface import naming, stock
from vitops.integrations.transformers.interface.call import Call
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.parts.attention import OUR_NAME, SELECTED_NAME, SELECTED_PACKED_NAME, is_flash

_MARKER = "_vitops_stock"


@dataclass(frozen=True)
class _Selection:
    config: Any
    notices: Notices
    is_packed: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self.config, self.notices, self.is_packed)


def _registered(config: Any, notices: Notices, is_packed: bool) -> _Selection:
    """Also run when a pickle is loaded, in a process that may not know the names yet."""
    from transformers import AttentionInterface

    for name in (SELECTED_NAME, SELECTED_PACKED_NAME):
        AttentionInterface.register(name, _attention)
    return _Selection(config, notices, is_packed)


def attention_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "config") and _may_use_the_interface(module)]


def select_ours(modules: list[nn.Module]) -> None:
    notices = Notices()
    for module in modules:
        if not is_selected(module):
            config: Any = copy.copy(module.config)
            is_packed = stock.is_packed(type(module))
            was_flash = is_flash(internals.attention_implementation(config))
            internals.set_attention_implementation(
                config, SELECTED_PACKED_NAME if is_packed or was_flash else SELECTED_NAME
            )
            setattr(module, _MARKER, _registered(module.config, notices, is_packed))
            module.config = config


def is_selected(module: nn.Module) -> bool:
    return _MARKER in vars(module)


def restore(module: nn.Module) -> None:
    if selection := vars(module).pop(_MARKER, None):
        module.config = selection.config


def _may_use_the_interface(module: nn.Module) -> bool:
    """Not a block or a model: those read the name to choose their masks, which must stay stock's."""
    is_attention = hasattr(module, "is_causal") or "Attention" in type(module).__name__
    homes = [sys.modules.get(each.__module__) for each in stock.forwards(type(module))]
    if not is_attention or not any(hasattr(home, "ALL_ATTENTION_FUNCTIONS") for home in homes):
        return False
    return not any(hasattr(each, "config") and _may_use_the_interface(each) for each in list(module.modules())[1:])


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Any]:
    selection = getattr(module, _MARKER)
    name = internals.attention_implementation(selection.config) or "eager"
    if name == OUR_NAME:
        return naming.attention(module, query, key, value, attention_mask, **options)
    own = stock.Stock(name, selection.notices, selection.is_packed or "flash" in name, selection.config)
    return Call(module, query, key, value, attention_mask, options, own).run()
