"""`attn_implementation="vitops"`."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from vitops._internals import transformers as internals
from vitops.integrations.attention import choice
from vitops.integrations.notices import Notices
from vitops.integrations.transformers.implementations import NOT_IN_SDPA, OUR_NAME
from vitops.integrations.transformers.inspection import attention_functions
from vitops.integrations.transformers.interface.call import attend
from vitops.integrations.transformers.interface.habits import habits_of
from vitops.integrations.transformers.interface.stock import Stock

# These drop queries before their last layers, and allow for a missing causal mask only under the name "sdpa".
_NEED_CAUSAL_MASKS = "transformers.models.gemma4"

_SIGNS_OF_A_TOWER = ("patch_size", "image_size", "num_mel_bins")
_MORE_THAN_SDPA = frozenset({*NOT_IN_SDPA, "cu_seq_lens_q", "output_attentions", "block_indices"})

_notices = Notices()


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    if OUR_NAME not in attention_functions():
        model: Any = PreTrainedModel
        model.get_correct_attn_implementation = _adding_our_name_to_tables(model.get_correct_attn_implementation)
    AttentionInterface.register(OUR_NAME, attention)
    AttentionMaskInterface.register(OUR_NAME, _mask)


def _adding_our_name_to_tables(choose: Callable[..., str]) -> Callable[..., str]:
    """Models such as GIT and SAM look the name up in a table of attention classes, right after they have chosen it."""

    @wraps(choose)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> str:
        name = choose(model, *args, **kwargs)
        for base in type(model).__mro__ if name == OUR_NAME else ():
            for table in vars(sys.modules.get(base.__module__, base)).values():
                if isinstance(table, dict) and isinstance(table.get("eager"), type):
                    table.setdefault(OUR_NAME, table.get("sdpa", table["eager"]))
        return name

    return wrapper


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Any]:
    config, qkv = getattr(module, "config", module), (query, key, value)
    # This comes first, since a small call feels each microsecond.
    is_plain = _default_for(type(config)) == "sdpa" and _MORE_THAN_SDPA.isdisjoint(options)
    is_small = is_plain and choice.is_sdpa_faster(query, key, choice.UNMASKED)
    if is_small and (attention_mask is None or not habits_of(module).builds_top_k_masks):
        return attention_functions()["sdpa"](module, *qkv, attention_mask, **options)  # type: ignore[no-any-return]
    return attend(stock_for(module, config), module, qkv, attention_mask, options)


def stock_for(module: Any, config: Any) -> Stock:
    # A model hands its keywords to its image and audio towers too, the offsets of its text among them.
    is_tower = not hasattr(config, "vocab_size") and any(hasattr(config, name) for name in _SIGNS_OF_A_TOWER)
    return Stock(_default_for(type(config)), _notices, not is_tower or habits_of(module).is_packed)


def _mask(*args: Any, **kwargs: Any) -> Any:
    from transformers.masking_utils import eager_mask, sdpa_mask

    kind = type(kwargs.get("config"))
    if _needs_causal_masks(kind):
        kwargs["allow_is_causal_skip"] = False
    return (eager_mask if _default_for(kind) == "eager" else sdpa_mask)(*args, **kwargs)


@torch.compiler.assume_constant_result
def _needs_causal_masks(kind: Any) -> bool:
    return any(base.__module__.startswith(_NEED_CAUSAL_MASKS) for base in kind.__mro__)


@torch.compiler.assume_constant_result
def _default_for(kind: Any) -> str:
    """What a model with this class of config would run on. One without SDPA may add its mask to the scores itself."""
    return "sdpa" if _supports_sdpa(kind) else "eager"


@cache
def _supports_sdpa(kind: type) -> bool:
    near = [(base, model) for base in kind.__mro__ for model in _models_beside(base)]
    own = [(base, model) for base, model in near if getattr(model, "config_class", None) is base] or near
    return not own or any(internals.supports_sdpa(model) for base, model in own if base is own[0][0])


def _models_beside(kind: type) -> list[type]:
    home = kind.__module__.replace("configuration_", "modeling_")
    if home == "transformers.modeling_utils" or home not in sys.modules:
        return []
    classes = [each for each in vars(sys.modules[home]).values() if isinstance(each, type) and each.__module__ == home]
    return [each for each in classes if internals.supports_sdpa(each) is not None]
