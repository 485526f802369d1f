"""`register_attention`: make the name "vitops" valid in transformers."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations import sdpa_attention  # noqa: F401

from vitops.integrations.rewrites import rewrite_of
from vitops.integrations.transformers.implementations import (
    OUR_NAME,
    SDPA_FUNCTION,
    attention_functions,
    implementation_of,
)
from vitops.integrations.transformers.interface import naming, selecting
from vitops.integrations.transformers.interface.traits import traits_of


def register() -> None:
    if OUR_NAME not in attention_functions():
        _after("get_correct_attn_implementation", _add_our_name_to_tables)
        _after("post_init", _select_packed_modules)
        _after("set_attn_implementation", _select_packed_modules)
    interface = rewrite_of(None, SDPA_FUNCTION)

    def attention(*args: Any, **kwargs: Any) -> Any:
        return naming.attention(interface, *args, **kwargs)

    AttentionInterface.register(OUR_NAME, attention)
    AttentionMaskInterface.register(OUR_NAME, naming.mask)


def _after(name: str, step: Callable[[Any, Any], None]) -> None:
    """Have this method of every model call `step` with the model and its result."""
    stock = getattr(PreTrainedModel, name)

    @wraps(stock)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        step(model, result := stock(model, *args, **kwargs))
        return result

    setattr(PreTrainedModel, name, method)


def _add_our_name_to_tables(model: Any, name: str) -> None:
    """Models such as GIT and SAM look the name up in a table of attention classes, right after they have chosen it."""
    for base in type(model).__mro__ if name == OUR_NAME else ():
        for table in vars(sys.modules.get(base.__module__, base)).values():
            if isinstance(table, dict) and isinstance(table.get("eager"), type):
                table.setdefault(OUR_NAME, table.get("sdpa", table["eager"]))


def _select_packed_modules(model: Any, _: None) -> None:
    """Under any name without "flash" in it, a packed module loops over its segments."""
    for module in selecting.attention_modules(model):
        selection = selecting.selection_of(module)
        if implementation_of(module.config) != OUR_NAME:
            if selection and selection.is_by_name:
                selecting.restore(module)
        elif not selection and traits_of(module).is_packed:
            selecting.select(module, naming.notices, is_by_name=True)
