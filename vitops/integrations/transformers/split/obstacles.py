"""What keeps a tower, or one of its passes, from being cut."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vitops._internals.torch import function_modes
from vitops.integrations.arguments import is_set
from vitops.integrations.tracing import dispatch_modes, in_func_transform
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.layouts.layout import Pass
from vitops.integrations.transformers.split import sharding

BY_HEAD = "it is sharded by head, so every rank must run all of its input"
# Their subclasses count too, such as quantised layers. The last is a pooling head.
_WITHIN_AN_IMAGE = nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.MultiheadAttention


def why_images_may_meet(tower: nn.Module) -> str | None:
    for path, module in tower.named_modules():
        is_known = isinstance(module, _WITHIN_AN_IMAGE) or inspection.treats_tokens_alike(module)
        is_drop_path = type(module).__name__.endswith("DropPath") and inspection.has_stock_forward(module)
        if not is_known and not is_drop_path:
            return f"{path or 'its forward'}, a {type(module).__name__}, may mix the tokens of different images"
    return sharding.why_sharding_is_unknown(tower)


def why_whole(call: Pass, names: Sequence[str]) -> str | None:
    for name, value in call.keywords.items():
        # A model hands its keywords on to the tower, and Trainer's count of labels is one of them.
        if isinstance(value, Tensor) and name not in names and name != "num_items_in_batch":
            return f"it was given {name} for all of that"
    if is_set(call.keywords.get("output_attentions", getattr(call.tower.config, "output_attentions", None))):
        return "its attention weights were asked for"
    return why_images_may_meet(call.tower)


def is_unnoticed(call: Pass) -> bool:
    """Whether a compiled tower's pass could be cut with nothing to tell but its speed."""
    tower = call.tower
    if not (call.watch.has_compiled_blocks and call.pixels.is_cpu) or torch.is_grad_enabled() or tower.training:
        return False
    if (
        dispatch_modes()
        or in_func_transform()
        or any(type(x).__name__ != "DeviceContext" for x in function_modes.or_else(list)())
    ):
        return False
    # Sharded weights are subclasses. So are torchao's, which like `torch.ao`'s layers may scale a whole input at once.
    is_plain = all(type(x) in (Tensor, nn.Parameter) for x in (call.pixels, *tower.parameters()))
    has_ao_layers = any(type(each).__module__.startswith("torch.ao.") for each in tower.modules())
    return is_plain and not has_ao_layers and call.watch.is_all_unobserved()
