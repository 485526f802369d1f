"""The attention functions of transformers: their names, their keywords, and who may want their weights."""

import copy
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops.integrations.arguments import Arguments, is_set
from vitops.integrations.source import is_library_code
from vitops.integrations.watching import HOOKS, as_in_the_forward_pass, why_watched

RUNS_AS_STOCK = "attention runs on transformers' own code"
NO_WEIGHTS = (
    'its weights may be wanted, and vitops never forms them: do not ask for them, and load the model with "sdpa"'
)

OUR_NAME, SELECTED_NAME = "vitops", "vitops_selected"
# With "flash" in the name, attention modules pass their offsets on rather than slice by them.
SELECTED_PACKED_NAME = "vitops_flash"

SDPA_FUNCTION = "transformers.integrations.sdpa_attention", "sdpa_attention_forward"

# These keywords change what an attention function computes, and it ignores any other.
NOT_IN_SDPA = ("softcap", "s_aux", "sinks")
NOT_IN_OUR_OPS = ("s_aux", "sinks", "position_bias", "block_indices")
_IN_OUR_OPS = ("softcap", "is_causal", "scaling", "sliding_window", "cu_seq_lens_q", "attention_mask")
KEYWORDS = (*NOT_IN_OUR_OPS, "dropout", *_IN_OUR_OPS)


def attention_functions() -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS


def why_keywords_matter(given: Arguments, names: Collection[str] = KEYWORDS, but: tuple[str, ...] = ()) -> str | None:
    for name, value in given.items():
        if name in names and name not in but and is_set(value):
            return f"it was given {name}"
    return None


def implementation_of(config: Any) -> str:
    """The name that the user has set, which a config of ours hides."""
    return internals.attention_implementation(config.stock_config if type(config) is Renamed else config) or "eager"


@torch.compiler.assume_constant_result
def why_foreign(name: str) -> str | None:
    """This goes by what is registered under the name, which a user may have replaced."""
    function = attention_functions().get(name)
    if function is None or is_library_code(getattr(function, "func", function)):
        is_known = name == "eager" if function is None else name in ("sdpa", "flex_attention")
        is_known = is_known or is_flash(name)
    else:
        is_known = name == OUR_NAME
    return None if is_known else f"the attention implementation {name!r} is not one of transformers' own: use theirs"


def is_flash(name: str) -> bool:
    return "flash" in name and name.startswith(("flash_attention", "kernels-community/"))


def are_weights_wanted(module: nn.Module, name: str) -> bool:
    """Whether transformers records what the module returns in this pass, or a user's hook would see eager's weights."""
    is_recorded = bool(torch_internals.hooks_of(module)) and internals.records_more_than_hidden_states()
    return as_in_the_forward_pass(module, is_recorded or (name == "eager" and bool(why_watched(HOOKS, [module]))))


class Renamed:
    """A live view of a config that names another attention function. All else is read from the config itself."""

    stock_config: Any
    renaming: Any

    def __init__(self, config: Any, renaming: Any) -> None:
        """`renaming.name_for` takes the config's own name, and gives the one to use."""
        vars(self).update(stock_config=config, renaming=renaming)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "stock_config":  # Copying asks for these before the view is filled.
            raise AttributeError(name)
        if name == internals.IMPLEMENTATION:
            return self.renaming.name_for(implementation_of(self))
        return getattr(self.stock_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock_config, name, value)

    def __iter__(self) -> Any:
        return iter(self.stock_config)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Renamed":
        return Renamed(*copy.deepcopy((self.stock_config, self.renaming), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.renaming.notices.is_quiet:  # A model that was served unasked is saved as stock.
            return operator.getitem, ([self.stock_config], 0)
        return Renamed, (self.stock_config, self.renaming)

    def __copy__(self) -> Any:
        """An edit to a copy must not reach the model."""
        return copy.copy(self.stock_config)
