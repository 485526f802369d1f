"""An option of Inductor's under which a block's first call is shorter. It does not change the code that runs."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from vitops._internals import torch as internals

_HEADER = "cpp_cache_precompile_headers"
# To precompile Inductor's header takes as long as that saves on five kernels. In inference a block has two or three.
_FEW_KINDS = 2


def are_few_kinds(parts: Iterable[nn.Module]) -> bool:
    """Each stage of an encoder such as Swin has its own widths, and so its own kernels."""
    return len({(type(each), *(x.shape for x in each.parameters())) for each in parts}) <= _FEW_KINDS


def inductor_settings(has_few_kinds: bool) -> dict[str, Any]:
    """They are part of a graph's key in the cache, so they may not depend on what the process compiled before."""
    if not has_few_kinds or torch.is_grad_enabled() or f"TORCHINDUCTOR_{_HEADER.upper()}" in os.environ:
        return {}
    return {_HEADER: False} if _HEADER in internals.list_options.or_else(list)() else {}
