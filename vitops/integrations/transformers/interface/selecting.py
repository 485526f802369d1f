"""A selected attention module gets a view of its config, which names our function."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vitops.integrations import overrides
from vitops.integrations.notices import Notices
from vitops.integrations.records import note_attention
from vitops.integrations.rewrites import Rewrite, rewrite_of
from vitops.integrations.source import forwards, is_library_code
from vitops.integrations.transformers import implementations
from vitops.integrations.transformers.implementations import RUNS_AS_STOCK, Renamed, implementation_of, is_flash
from vitops.integrations.transformers.interface import naming
from vitops.integrations.transformers.interface.call import attend, attend_step
from vitops.integrations.transformers.interface.stock import Stock
from vitops.integrations.transformers.interface.traits import traits_of
from vitops.integrations.watching import USER_CODE, why_watched


@dataclass(eq=False)
class Selection:
    module: nn.Module
    notices: Notices
    interface: Rewrite
    is_packed: bool
    compares_the_name: bool
    shows_weights: bool
    is_by_name: bool  # It then holds only while the config names "vitops".
    is_a_decoders: bool = False  # It then holds only under "sdpa", and outside a graph.

    def name_for(self, stock_name: str) -> str:
        """Under its own name, the module runs exactly as it would have without us."""
        if (self.is_by_name and stock_name != implementations.OUR_NAME) or self.notices.must_store_stock():
            return stock_name
        if self.is_a_decoders and (stock_name != "sdpa" or torch.compiler.is_compiling() or torch.jit.is_tracing()):
            return stock_name
        cause = implementations.why_foreign(stock_name) or self.interface.why_not(self.module)
        if self.is_a_decoders:  # A user's own `forward` may go by the name.
            cause = cause or why_watched(USER_CODE, [self.module])
        # Only the module knows in what form it returns the weights of several segments.
        if self.is_packed and implementations.are_weights_wanted(self.module, stock_name):
            cause = cause or implementations.NO_WEIGHTS
        if self.compares_the_name:
            cause = cause or "its code goes by the name of the attention implementation: upgrade transformers"
        note_attention(self.module, cause)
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


def interface_of(kind: type) -> Rewrite:
    """For the attention functions that a module of this class would call."""
    _register()
    traits = traits_of(kind)
    loop = [("torch", "split"), ("torch", "cat")] * traits.is_packed  # over its segments, which offsets replace
    return rewrite_of(None, implementations.SDPA_FUNCTION, (traits.eager_home, traits.eager_name), *loop)


def select(
    module: Any,
    notices: Notices,
    shows_weights: bool = False,
    *,
    is_final: bool = False,
    is_by_name: bool = False,
    is_a_decoders: bool = False,
) -> None:
    """A module that is selected already keeps its notices, unless these are final or it holds for one name alone."""
    interface, traits = interface_of(type(module)), traits_of(module)
    earlier = selection_of(module)
    if earlier and not (earlier.is_by_name or earlier.is_a_decoders) and (earlier.notices is notices or not is_final):
        earlier.interface = interface
        return
    restore(module)
    flags = traits.is_packed, traits.compares_the_name, shows_weights, is_by_name, is_a_decoders
    module.config = Renamed(module.config, Selection(module, notices, interface, *flags))


def select_packed(block: nn.Module, notices: Notices) -> bool:
    """Have transformers' own packed modules in the block pass their offsets on. Returns whether it holds any."""
    found = [
        each for each in attention_modules(block) if is_library_code(type(each).forward) and traits_of(each).is_packed
    ]
    for module in found:
        select(module, notices, is_final=True)
    return bool(found)


def selection_of(module: nn.Module) -> Selection | None:
    config = vars(module).get("config")
    return config.renaming if isinstance(config, Renamed) else None


def restore(module: Any) -> None:
    if selection_of(module):
        module.config = module.config.stock_config


def restore_all(model: nn.Module) -> None:
    """Undo every selection and every override."""
    for module in model.modules():
        overrides.restore(module)
        restore(module)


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
    if name == "sdpa" and (out := attend_step(module, query, key, value, attention_mask, options)) is not None:
        return out, None
    if name == implementations.OUR_NAME:
        stock = naming.stock_for(module, config)
    else:
        stock = Stock(name, selection.notices, selection.is_packed or is_flash(name), config, selection.shows_weights)
    return attend(stock, module, (query, key, value), attention_mask, options)
