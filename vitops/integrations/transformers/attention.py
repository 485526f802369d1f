"""Our attention behind transformers' attention interface, for any module that hands that `cu_seqlens`."""

import copy
import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals import transformers as internals
from vitops.integrations.transformers.arguments import Arguments, is_set
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.parts.attention import OUR_NAME, RUNS_AS_STOCK, is_flash, is_plain_implementation
from vitops.integrations.transformers.parts.packed import covers
from vitops.integrations.transformers.tracing import is_readable
from vitops.ops.attention import varlen_attention

_MARKER = "_vitops_stock"
_INEXPRESSIBLE = ("sliding_window", "softcap", "s_aux", "position_bias")
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@dataclass(frozen=True)
class _Stock:
    """Kept on a module that selects our attention."""

    config: Any
    notices: Notices

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self.config, self.notices)


def _registered(config: Any, notices: Notices) -> _Stock:
    """Also run when a pickle is loaded, in a process that may not know the name yet."""
    from transformers import AttentionInterface

    AttentionInterface.register(OUR_NAME, _attention)
    return _Stock(config, notices)


def packed_modules(model: nn.Module) -> list[nn.Module]:
    kinds = {kind for kind in {type(module) for module in model.modules()} if _passes_offsets(kind)}
    return [module for module in model.modules() if type(module) in kinds]


def select_ours(modules: list[nn.Module]) -> None:
    """Give each module a config of its own that names our attention, and keep the shared one."""
    notices = Notices()
    for module in modules:
        if not is_selected(module):
            config: Any = copy.copy(module.config)
            internals.set_attention_implementation(config, OUR_NAME)
            setattr(module, _MARKER, _registered(module.config, notices))
            module.config = config


def is_selected(module: nn.Module) -> bool:
    return _MARKER in vars(module)


def restore(module: nn.Module) -> None:
    if stock := vars(module).pop(_MARKER, None):
        module.config = stock.config


def _passes_offsets(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return False
    # The keywords of a call are constants of the calling code: a tuple of names, or one name each.
    return any(each == "cu_seq_lens_q" or (type(each) is tuple and "cu_seq_lens_q" in each) for each in code.co_consts)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, Any]:
    """q, k and v are `[1, H, T, D]`; the result is `[1, T, H, D]`."""
    stock = getattr(module, _MARKER)
    implementation = internals.attention_implementation(stock.config)
    if cause := _why_stock(implementation, query, attention_mask, options):
        stock.notices.give(RUNS_AS_STOCK, cause)
        return _stock_attention(module, stock.config, (query, key, value), attention_mask, options)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    causal = getattr(module, "is_causal", False) if options.get("is_causal") is None else options["is_causal"]
    offsets = options["cu_seq_lens_q"], options.get("cu_seq_lens_k")
    return varlen_attention(q, k, v, *offsets, scale=options.get("scaling"), causal=causal).unsqueeze(0), None


def _why_stock(implementation: str | None, query: Tensor, mask: Tensor | None, options: Arguments) -> str | None:
    if not is_plain_implementation(implementation):
        return f"the attention implementation {implementation!r} is not one of transformers' own"
    if options.get("dropout"):
        return "vitops has no attention_dropout"
    for name in (*_INEXPRESSIBLE, "output_attentions"):
        if is_set(options.get(name)):
            return f"it was given {name}"
    offsets = options.get("cu_seq_lens_q")
    if mask is not None or offsets is None or query.shape[0] != 1:
        return "its input is not one packed sequence with cu_seqlens and no attention_mask"
    # Stock's flash path does not read them either.
    if not is_flash(implementation) and is_readable(offsets) and not covers(offsets, query.shape[2]):
        return "cu_seqlens does not run from 0 to the count of tokens"
    return None


def _stock_attention(
    module: Any, config: Any, qkv: tuple[Tensor, ...], mask: Tensor | None, options: Arguments
) -> tuple[Tensor, Any]:
    """What the module would have done under its own config."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = internals.attention_implementation(config)
    eager = getattr(sys.modules[inspect.unwrap(type(module).forward).__module__], "eager_attention_forward", None)
    kernel = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)
    stand_in = copy.copy(module)  # flash kernels look their own name up in the module's config
    stand_in.config = config
    if "flash" in (name or "") or options.get("cu_seq_lens_q") is None:
        return kernel(stand_in, *qkv, attention_mask=mask, **options)  # type: ignore[no-any-return]
    lengths = options["cu_seq_lens_q"].diff().tolist()
    options = {key: value for key, value in options.items() if key not in _PACKING}
    segments = zip(*(x.split(lengths, dim=2) for x in qkv), strict=True)
    outputs, weights = zip(*(kernel(stand_in, *each, attention_mask=mask, **options) for each in segments), strict=True)
    return torch.cat(outputs, dim=1), list(weights)
