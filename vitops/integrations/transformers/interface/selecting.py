"""`patch(attention_only=True)`: each attention module gets a view of its config, which names our function."""

import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vitops.integrations.notices import Notices
from vitops.integrations.source import forwards
from vitops.integrations.transformers import implementations
from vitops.integrations.transformers.implementations import RUNS_AS_STOCK, Renamed, implementation_of, is_flash
from vitops.integrations.transformers.interface import naming
from vitops.integrations.transformers.interface.call import attend
from vitops.integrations.transformers.interface.habits import habits_of
from vitops.integrations.transformers.interface.stock import Stock


@dataclass(eq=False)
class Selection:
    module: nn.Module
    notices: Notices
    is_packed: bool
    compares_the_name: bool
    shows_weights: bool

    def name_for(self, stock_name: str) -> str:
        """Under its own name, the module runs exactly as it would have without us."""
        cause = implementations.why_foreign(stock_name)
        # Only the module knows in what form it returns the weights of several segments.
        if self.is_packed and implementations.are_weights_wanted(self.module, stock_name):
            cause = cause or implementations.NO_WEIGHTS
        if self.compares_the_name:
            cause = cause or "its code goes by the name of the attention implementation"
        if cause:
            self.notices.give(RUNS_AS_STOCK, cause)
            return stock_name
        takes_offsets = self.is_packed or is_flash(stock_name)
        return implementations.SELECTED_PACKED_NAME if takes_offsets else implementations.SELECTED_NAME

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register()  # A pickle may be loaded in a process that does not know the names yet.
        vars(self).update(state)


def attention_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _may_use_the_interface(module)]


def select(module: Any, notices: Notices, *, shows_weights: bool = False) -> None:
    _register()
    restore(module)
    habits = habits_of(module)
    selection = Selection(module, notices, habits.is_packed, habits.compares_the_name, shows_weights)
    module.config = Renamed(module.config, selection)


def select_the_rest(modules: list[nn.Module], notices: Notices) -> None:
    """A module that is selected already keeps its selection, which may be a family's."""
    for module in modules:
        if not selection_of(module):
            select(module, notices)


def selection_of(module: nn.Module) -> Selection | None:
    config = vars(module).get("config")
    return config.renaming if isinstance(config, Renamed) else None


def restore(module: Any) -> None:
    if selection_of(module):
        module.config = module.config.stock_config


def _register() -> None:
    from transformers import AttentionInterface

    for name in (implementations.SELECTED_NAME, implementations.SELECTED_PACKED_NAME):
        AttentionInterface.register(name, _attention)


def _may_use_the_interface(module: nn.Module) -> bool:
    """A block or a model does not count. It reads the name to choose its masks, which must stay stock's."""
    if "config" not in vars(module) or not (hasattr(module, "is_causal") or "Attention" in type(module).__name__):
        return False
    homes = [sys.modules.get(each.__module__) for each in forwards(type(module))]
    is_at_home = any(hasattr(home, "ALL_ATTENTION_FUNCTIONS") for home in homes)
    return is_at_home and not any(map(_may_use_the_interface, list(module.modules())[1:]))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Any]:
    selection, config, name = module.config.renaming, module.config.stock_config, implementation_of(module.config)
    if name == implementations.OUR_NAME:
        stock = naming.stock_for(module, config)
    else:
        stock = Stock(name, selection.notices, selection.is_packed or is_flash(name), config, selection.shows_weights)
    return attend(stock, module, (query, key, value), attention_mask, options)
