"""Our attention for any model that hands `cu_seqlens` to transformers' attention interface.

Importing this adds one name to that interface. Only the attention modules that are patched use it.
"""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from vitops.integrations.transformers.parts import refuse_dropout
from vitops.ops.attention import varlen_attention

# With "flash" in the name, attention modules pass their offsets on rather than slice by them.
_NAME = "vitops_flash"
_UNSUPPORTED = ("sliding_window", "softcap", "s_aux", "position_bias", "output_attentions")


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """q, k and v are `[1, H, T, D]`; the result is `[1, T, H, D]`."""
    refuse_dropout(dropout)
    for name in _UNSUPPORTED:
        if options.get(name) is not None and options[name] is not False:
            raise NotImplementedError(f"vitops' attention does not support {name}")
    if attention_mask is not None or cu_seq_lens_q is None or query.shape[0] != 1:
        raise NotImplementedError("vitops' attention needs one packed sequence with cu_seqlens, and no attention_mask")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    return varlen_attention(q, k, v, cu_seq_lens_q, cu_seq_lens_k, scale=scaling, causal=causal).unsqueeze(0), None


AttentionInterface.register(_NAME, _attention)


@dataclass(frozen=True)
class StockConfig:
    """Kept on a patched module. Unpickling it imports this file, and so registers the name."""

    config: Any

    def restore(self, module: Any) -> None:
        module.config = self.config


def patch_attention(model: nn.Module, marker: str) -> None:
    """Give each packed attention module a config of its own, and keep the shared one under `marker`."""
    packed = {kind for kind in {type(module) for module in model.modules()} if _passes_offsets(kind)}
    if not packed:
        raise ValueError(f"no module of {type(model).__name__} passes cu_seqlens to transformers' attention interface")
    for module in model.modules():
        if type(module) in packed and not hasattr(module, marker):
            config: Any = copy.copy(module.config)
            config._attn_implementation_internal = _NAME  # the public setter would reach shared sub-configs
            setattr(module, marker, StockConfig(module.config))
            module.config = config


def _passes_offsets(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return False
    # The keywords of a call are constants of the calling code: a tuple of names, or one name each.
    return any(each == "cu_seq_lens_q" or (type(each) is tuple and "cu_seq_lens_q" in each) for each in code.co_consts)
