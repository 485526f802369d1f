"""`attn_implementation="vitops"`."""

import sys
from typing import Any

import torch
from torch import Tensor

from vitops._internals import transformers as internals
from vitops.integrations.transformers.inspection import attention_functions
from vitops.integrations.transformers.interface.call import Call, is_stock_faster
from vitops.integrations.transformers.interface.stock import NOT_IN_SDPA, Stock
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.parts.attention import OUR_NAME

# These drop queries before their last layers, and allow for a missing causal mask only under the name "sdpa".
_NEED_CAUSAL_MASKS = "transformers.models.gemma4"

_NOT_PLAIN = frozenset({*NOT_IN_SDPA, "cu_seq_lens_q", "output_attentions"})

_notices = Notices()
_defaults: dict[str, str] = {}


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
    default = _default_for(type(getattr(module, "config", module)).__module__)
    is_plain = default == "sdpa" and query.dim() == 4 and not any(name in _NOT_PLAIN for name in options)
    if is_plain and is_stock_faster(query, key, attention_mask):  # first, since a small call feels each microsecond
        return attention_functions()["sdpa"](module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    return Call(module, query, key, value, attention_mask, options, Stock(default, _notices)).run()


def _mask(*args: Any, **kwargs: Any) -> Any:
    from transformers.masking_utils import eager_mask, sdpa_mask

    home = type(kwargs.get("config")).__module__
    if home.startswith(_NEED_CAUSAL_MASKS):
        kwargs["allow_is_causal_skip"] = False
    return (eager_mask if _default_for(home) == "eager" else sdpa_mask)(*args, **kwargs)


@torch.compiler.assume_constant_result
def _default_for(home: str) -> str:
    """What the model of this module would run on. One that cannot use SDPA may add its mask to the scores itself."""
    if home not in _defaults:
        source = sys.modules.get(home.replace("configuration_", "modeling_"))
        own = [each for each in vars(source).values() if isinstance(each, type)] if source else []
        support = [internals.supports_sdpa(each) for each in own if source and each.__module__ == source.__name__]
        _defaults[home] = "eager" if False in support and True not in support else "sdpa"
    return _defaults[home]
