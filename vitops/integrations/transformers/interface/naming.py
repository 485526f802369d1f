"""The attention function and the masks of `attn_implementation="vitops"`."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vitops._internals import transformers as internals
from vitops.integrations.attention import choice
from vitops.integrations.notices import Notices
from vitops.integrations.rewrites import Rewrite
from vitops.integrations.transformers.implementations import NOT_IN_SDPA, attention_functions
from vitops.integrations.transformers.interface.call import attend, attend_step
from vitops.integrations.transformers.interface.stock import Stock
from vitops.integrations.transformers.interface.traits import traits_of

# These drop queries before their last layers, and allow for a missing causal mask only under the name "sdpa".
_NEED_CAUSAL_MASKS = "transformers.models.gemma4"

_SIGNS_OF_A_TOWER = ("patch_size", "image_size", "num_mel_bins")
_MORE_THAN_SDPA = frozenset({*NOT_IN_SDPA, "cu_seq_lens_q", "output_attentions", "block_indices"})

notices = Notices()


def attention(
    interface: Rewrite,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, Any]:
    config, qkv = getattr(module, "config", module), (query, key, value)
    # This comes first, since a small call feels each microsecond.
    is_plain = _default_for(type(config)) == "sdpa" and _MORE_THAN_SDPA.isdisjoint(options)
    out = attend_step(module, *qkv, attention_mask, options) if is_plain else None
    if out is not None and not interface.why_not(module):
        return out, None
    is_small = is_plain and choice.is_sdpa_faster(query, key, choice.UNMASKED)
    if is_small and (attention_mask is None or not traits_of(module).builds_top_k_masks):
        return attention_functions()["sdpa"](module, *qkv, attention_mask, **options)  # type: ignore[no-any-return]
    stock = stock_for(module, config)
    return attend(stock, module, qkv, attention_mask, options, interface.why_not(module))


def stock_for(module: Any, config: Any) -> Stock:
    # A model hands its keywords to its image and audio towers too, the offsets of its text among them.
    is_tower = not hasattr(config, "vocab_size") and any(hasattr(config, name) for name in _SIGNS_OF_A_TOWER)
    return Stock(_default_for(type(config)), notices, not is_tower or traits_of(module).is_packed)


def mask(*args: Any, **kwargs: Any) -> Any:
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
