"""`attn_implementation="vitops"`."""

import sys
from typing import Any

import torch
from torch import Tensor

from vitops._internals import transformers as internals
from vitops.integrations.transformers.inspection import attention_functions
from vitops.integrations.transformers.interface.call import Call, is_stock_faster
from vitops.integrations.transformers.interface.stock import NOT_IN_SDPA, Stock, is_packed
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.parts.attention import OUR_NAME

# These drop queries before their last layers, and allow for a missing causal mask only under the name "sdpa".
_NEED_CAUSAL_MASKS = "transformers.models.gemma4"

_SIGNS_OF_A_TOWER = ("patch_size", "image_size", "num_mel_bins")
_NOT_PLAIN = frozenset({*NOT_IN_SDPA, "cu_seq_lens_q", "output_attentions"})

_notices = Notices()
_defaults: dict[type, str] = {}


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(OUR_NAME, attention)
    AttentionMaskInterface.register(OUR_NAME, _mask)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Any]:
    if options.get("block_indices") is not None:  # which such a model leaves out of its mask, under any name but SDPA's
        raise NotImplementedError(
            f'{type(module).__name__} selects blocks of keys: use attn_implementation="sdpa" for it'
        )
    default = _default_for(type(getattr(module, "config", module)))
    is_plain = default == "sdpa" and query.dim() == 4 and not any(name in _NOT_PLAIN for name in options)
    if is_plain and is_stock_faster(query, key, attention_mask):  # first, since a small call feels each microsecond
        return attention_functions()["sdpa"](module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    stock = Stock(default, _notices, takes_offsets=not _is_unpacked_tower(module))
    return Call(module, query, key, value, attention_mask, options, stock).run()


def _is_unpacked_tower(module: Any) -> bool:
    """A model hands its keywords to its image and audio towers too, the offsets of its text among them."""
    config = getattr(module, "config", None)
    is_tower = not hasattr(config, "vocab_size") and any(hasattr(config, name) for name in _SIGNS_OF_A_TOWER)
    return is_tower and not is_packed(type(module))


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
    if kind not in _defaults:
        near = [(base, model) for base in kind.__mro__ for model in _models_beside(base)]
        own = [(base, model) for base, model in near if getattr(model, "config_class", None) is base] or near
        support = [internals.supports_sdpa(model) for base, model in own if base is own[0][0]]
        _defaults[kind] = "sdpa" if any(support) or not support else "eager"
    return _defaults[kind]


def _models_beside(kind: type) -> list[type]:
    home = kind.__module__.replace("configuration_", "modeling_")
    if home == "transformers.modeling_utils" or home not in sys.modules:
        return []
    classes = [each for each in vars(sys.modules[home]).values() if isinstance(each, type) and each.__module__ == home]
    return [each for each in classes if internals.supports_sdpa(each) is not None]
