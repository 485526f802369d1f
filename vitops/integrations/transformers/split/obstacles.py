"""What keeps a tower, or one of its passes, from being cut."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vitops._internals.torch import hooks_of
from vitops.integrations.arguments import is_set
from vitops.integrations.int8_weight import Int8Weight
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.implementations import implementation_of, why_foreign
from vitops.integrations.transformers.layouts.layout import Pass
from vitops.integrations.transformers.split import sharding
from vitops.integrations.watching import ANY_MODE, why_watched

BY_HEAD = "it is sharded by head, so every rank must run all of its input"
# Their subclasses count too, such as quantised layers. The last is a pooling head.
_WITHIN_AN_IMAGE = nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.MultiheadAttention
# A model hands its keywords on to the tower, and these are for its loss. Ranks may differ in them.
FOR_THE_LOSS = "labels", "shift_labels", "num_items_in_batch"


def why_images_may_meet(tower: nn.Module) -> str | None:
    for path, module in tower.named_modules():
        is_known = isinstance(module, _WITHIN_AN_IMAGE) or inspection.treats_tokens_alike(module)
        is_drop_path = type(module).__name__.endswith("DropPath") and inspection.has_stock_forward(module)
        scales_all_at_once = type(module).__module__.startswith("torch.ao.")
        if scales_all_at_once or not (is_known or is_drop_path):
            return f"{path or 'its forward'}, a {type(module).__name__}, may mix the tokens of different images"
    return sharding.why_sharding_is_unknown(tower)


def why_whole(call: Pass, names: Sequence[str]) -> str | None:
    for name, value in call.keywords.items():
        if isinstance(value, Tensor) and name not in (*names, *FOR_THE_LOSS):
            return f"it was given {name} for all of that"
    if is_set(call.keywords.get("output_attentions", getattr(call.tower.config, "output_attentions", None))):
        return "its attention weights were asked for"
    return why_foreign(implementation_of(call.tower.config)) or why_images_may_meet(call.tower)


def has_a_users_hook(tower: nn.Module) -> bool:
    """Whether one is on a module inside the tower. A hook on the tower itself sees the whole input."""
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks_of(*list(tower.modules())[1:]))
    return not all(home.startswith(("torch.", "transformers.", "peft.", "accelerate.")) for home in homes)


def is_unnoticed(call: Pass) -> bool:
    """True if splitting cannot change what the user sees: no hooks, no modes, no foreign modules."""
    tower = call.tower
    if not call.pixels.is_cpu or torch.is_grad_enabled() or tower.training or why_watched(ANY_MODE):
        return False
    # Sharded weights are subclasses. So are torchao's, which may scale a whole input at once.
    is_plain = all(type(x) in (Tensor, nn.Parameter, Int8Weight) for x in (call.pixels, *tower.parameters()))
    return is_plain and call.watch.is_all_unobserved()
