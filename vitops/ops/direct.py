"""The short way to a kernel. A decoding step makes hundreds of calls, whose cost the dispatcher would double."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from vitops._internals import torch as internals

_PLAIN = Tensor, nn.Parameter
# Without one of these names, every call goes through the dispatcher.
_dispatch_modes, _in_a_transform, _is_tracing, is_profiled = (
    (lambda: True) if each.why_missing() else each.get()
    for each in (
        internals.dispatch_mode_count,
        internals.in_func_transform,
        internals.is_tracing,
        internals.is_profiled,
    )
)


def is_unobserved(*tensors: Any) -> bool:
    """True if the dispatcher would hand these to the CPU's kernel as they are, with no record but a profiler's."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if has_torch_function(tensors):  # This comes first, since a mode would see each attribute that is read.
        return False
    is_recorded = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN or not x.is_cpu or x.is_neg() or (is_recorded and x.requires_grad)):
            return False
    return not (
        _dispatch_modes()
        or _in_a_transform()
        or _is_tracing()
        or torch.is_autocast_enabled("cpu")
        or internals.in_forward_mode()
    )
