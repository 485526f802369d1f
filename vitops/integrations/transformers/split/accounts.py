"""An account of a pass, by which the ranks of a group see that they were given the same one."""

import hashlib
import reprlib
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.transformers.layouts.layout import Layout, Pass
from vitops.integrations.transformers.split import obstacles
from vitops.integrations.transformers.split.rules import Rules

_SAMPLES = 4096
_STRIDE = 2654435761  # A prime, so the samples fall on no pattern of rows or channels.


def account_of(call: Pass, layout: Layout, rules: Rules) -> dict[str, str]:
    """In the order in which a difference is best reported."""
    given = {name: x for name, x in sorted(call.keywords.items()) if name not in obstacles.FOR_THE_LOSS}
    trains = torch.is_grad_enabled()
    return {name: _spelled(value) for name, value in given.items() if value is not None} | {
        "the pixels' shape": str(list(call.pixels.shape)),
        "a sample of the pixels": _spelled(_sample_of(call.pixels.detach())),
        "whether weights train": str(trains and any(each.requires_grad for each in call.tower.parameters())),
        "whether the pixels train": str(trains and call.pixels.requires_grad),
        "why it must run whole": str(obstacles.why_whole(call, layout.names)),
        "the cost of a part": f"{rules.cost_of_a_patch} and {rules.cost_of_a_pair}",
    }


def _sample_of(pixels: Tensor) -> Tensor:
    places = torch.arange(min(_SAMPLES, pixels.numel()), device=pixels.device) * _STRIDE % max(pixels.numel(), 1)
    return pixels[torch.unravel_index(places, pixels.shape)] if len(places) else places


def _spelled(value: Any) -> str:
    if not isinstance(value, Tensor | list | tuple | bool | int | float | str):
        return type(value).__name__
    values = value.tolist() if isinstance(value, Tensor) else value
    short, full = reprlib.repr(values), repr(values)
    return short if short == full else f"{short} (hash {hashlib.sha256(full.encode()).hexdigest()[:16]})"
