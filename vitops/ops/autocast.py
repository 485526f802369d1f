"""The autocast kernel of every op."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, ExcludeDispatchKeyGuard, Tensor  # type: ignore[attr-defined]

from vitops._internals.torch import is_called_by_inductor

KEYS = [name for name in DispatchKey.__members__ if name.startswith("Autocast")]
_KEYSET = reduce(DispatchKeySet.__or__, (DispatchKeySet(getattr(DispatchKey, name)) for name in KEYS))


def kernel(op: Callable[..., Any], count: int) -> Callable[..., Any]:
    """It casts the first `count` arguments, and keeps autocast away from the float32 products inside `op`.

    `torch.library.register_autocast` would pin one dtype.
    """

    def cast_and_call(*args: Any) -> Any:
        # Inductor's code holds its casts already, and reads a result as the dtype that it traced. Yet its backward
        # pass runs under whatever autocast is active then.
        casts = count if count and not is_called_by_inductor() else 0
        cast = [to_active_dtype(x) for x in args[:casts]]
        with ExcludeDispatchKeyGuard(_KEYSET):
            return op(*cast, *args[casts:])

    return cast_and_call


def active_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which one of PyTorch's products would take `x`."""
    device = "cpu" if x.is_cpu else x.device.type
    is_cast = x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast and x.is_floating_point() else x.dtype


def to_active_dtype(x: Tensor) -> Tensor:
    return x if (dtype := active_dtype(x)) == x.dtype else x.to(dtype)
