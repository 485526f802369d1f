"""A patched tower's forward: the class's own, through its layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.arguments import bind, is_set
from vitops.integrations.notices import Notices
from vitops.integrations.tracing import is_readable
from vitops.integrations.transformers.layouts.layout import Layout, Pass
from vitops.integrations.transformers.parts.attention import Patched
from vitops.integrations.transformers.watch import Watch


@dataclass
class PatchedTower:
    layout: Layout
    stock_forward: Any  # This is None if the class's `forward` is not transformers' own.
    names: tuple[str, ...]  # These are its positional parameters, of which the first takes the pixels.
    patch_shape: tuple[int, ...]
    watch: Watch
    notices: Notices
    attention: Patched
    splitter: Callable[[Pass], Any] | None = None  # This runs a pass in pieces. A trace does without it.


def forward(tower: Any, patched: PatchedTower, /, *args: Any, **kwargs: Any) -> Any:
    keywords = bind(patched.names, args, kwargs)
    # Another `forward` may change the inputs, and then what we work out from them would be stale.
    if type(tower).forward is not patched.stock_forward or not keywords:
        return type(tower).forward(tower, *args, **kwargs)
    pixels = keywords.pop(patched.names[0])
    if not isinstance(pixels, Tensor):
        raise TypeError(f"{patched.names[0]} must be a tensor, got {type(pixels).__name__}")
    if torch.compiler.is_dynamo_compiling():
        for name in ("output_hidden_states", "output_attentions"):
            if is_set(keywords.get(name, getattr(tower.config, name))):
                patched.watch.install_output_hooks()
    call = Pass(tower, pixels, keywords, patched.watch, patched.patch_shape, is_readable(pixels))
    return patched.splitter(call) if call.is_readable and patched.splitter else patched.layout.forward(call)
