"""The `vitops` namespace, and what registering an op in it means."""

from collections.abc import Callable
from typing import Any

import torch

from vitops.ops import autocast, fingerprint, sharding
from vitops.ops.autograd import Derivative, register_autograd

_library = torch.library.Library("vitops", "DEF")

# CompositeExplicitAutograd is the default for every device that has no entry of its own.
_DEVICE_KEYS = ("CPU", "CUDA", "CompositeExplicitAutograd")
# These are `torch.vmap`'s, and that of `autograd.grad(is_grads_batched=True)`.
_BATCHING_KEYS = ("FuncTorchBatched", "Batched")


def define(
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    derivative: Derivative | None = None,
    composed: Callable[..., Any] | None = None,
    autocast_inputs: int = 0,
) -> Any:
    """Register an op. Under autocast its first `autocast_inputs` tensors take the active dtype.

    `composed` is the op in PyTorch's own ops, which then serve `vmap` and forward-mode AD. Without it, the first loops
    over the batch and the second raises.

    The dispatcher drops trailing arguments that equal their defaults, so each of these functions repeats them.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.vitops, name).default
    parsed = sharding.schemas[name] = torch.parse_schema(schema)
    run = register_autograd(_library, op, parsed, derivative, run, composed)
    for key in _DEVICE_KEYS:
        _library.impl(name, run, key)
    torch.library.register_fake(op, _with_late_registrations(fake), lib=_library)
    for key in autocast.KEYS:
        _library.impl(name, autocast.kernel(op, autocast_inputs), key)
    if composed is not None:
        for key in _BATCHING_KEYS:
            _library.impl(name, autocast.kernel(composed, autocast_inputs), key)
    return op


def _with_late_registrations(fake: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        sharding.register_if_in_use()
        fingerprint.register_if_compiling()
        return fake(*args, **kwargs)

    return kernel
