"""A patched tower's forward: the class's own, through its layout."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from vitops.integrations.arguments import bind, is_set
from vitops.integrations.notices import Notices
from vitops.integrations.transformers.layouts.layout import Layout, Pass
from vitops.integrations.transformers.parts.attention import Patched
from vitops.integrations.transformers.watch import Watch
from vitops.integrations.watching import is_readable


class Splitting(Protocol):
    """Runs a pass in pieces."""

    @property
    def is_asked(self) -> bool: ...

    def __call__(self, call: Pass) -> Any: ...


@dataclass
class PatchedTower:
    layout: Layout
    stock_forward: Any  # None if the class's `forward` is not transformers' own.
    names: tuple[str, ...]  # its positional parameters, of which the first takes the pixels
    patch_shape: tuple[int, ...]
    watch: Watch
    notices: Notices
    attention: Patched
    splitter: Splitting | None = None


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
    if patched.splitter is not None and call.is_readable:
        return patched.splitter(call)
    if patched.splitter is not None and patched.splitter.is_asked:
        patched.notices.give("the tower runs on its whole input", "a trace of a whole tower cannot be split")
    return patched.layout.forward(call)
