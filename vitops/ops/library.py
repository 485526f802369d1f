"""The `vitops` namespace, and what registering an op in it means."""

from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, ExcludeDispatchKeyGuard, Tensor  # type: ignore[attr-defined]

from vitops.ops import sharding
from vitops.ops.autograd import Derivative, register_autograd

_library = torch.library.Library("vitops", "DEF")

# CompositeExplicitAutograd is the default for every device that has no entry of its own.
_DEVICE_KEYS = ("CPU", "CUDA", "CompositeExplicitAutograd")
_AUTOCAST_KEYS = [name for name in DispatchKey.__members__ if name.startswith("Autocast")]


def define(
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    derivative: Derivative | None = None,
    autocast_inputs: int = 0,
) -> Any:
    """Register an op. Under autocast its first `autocast_inputs` tensors take the active dtype.

    The dispatcher drops trailing arguments that equal their defaults, so `run` and `fake` repeat them.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.vitops, name).default
    parsed = sharding.schemas[name] = torch.parse_schema(schema)
    run = register_autograd(_library, op, parsed, derivative, run)
    for key in _DEVICE_KEYS:
        _library.impl(name, run, key)
    torch.library.register_fake(op, _with_sharding_rules(fake), lib=_library)
    for key in _AUTOCAST_KEYS:
        _library.impl(name, _autocast_kernel(op, key, autocast_inputs), key)
    return op


def _with_sharding_rules(fake: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        sharding.register_if_in_use()
        return fake(*args, **kwargs)

    return kernel


def _autocast_kernel(op: Any, key: str, count: int) -> Callable[..., Any]:
    # `register_autocast` would pin one dtype. Ops that cast nothing need this too: it keeps autocast
    # away from the float32 matrix products inside their kernels.
    keys = DispatchKeySet(getattr(DispatchKey, key))

    def kernel(*args: Any) -> Any:
        cast = [_to_active_dtype(x) for x in args[:count]]
        with ExcludeDispatchKeyGuard(keys):
            return op(*cast, *args[count:])

    return kernel


def _to_active_dtype(x: Tensor) -> Tensor:
    device = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64
    if eligible and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x
