"""Step 1 outside a graph: while a module runs, its calls of SDPA go to `attention`."""

from collections.abc import Callable
from math import inf
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitops._internals.torch import function_modes
from vitops.integrations.arguments import Arguments, first_tensor
from vitops.integrations.attention import call, choice
from vitops.integrations.tracing import (
    as_in_the_forward_pass,
    current_checkpoint,
    dispatch_modes,
    in_func_transform,
    is_traced,
)
from vitops.ops.autocast import active_dtype

SWAPPED = "swapped"  # This is the state of a module whose only override is `forward` below.

_function_modes = function_modes.or_else(list)

# In inference the mode takes about 0.3 ms of a pass, since the caches are cold. So a call must be this much larger.
_MARGIN_IN_INFERENCE = 3
# A module that has given SDPA a bias for each head, as Swin's and T5's do, would pay that in every pass for nothing.
_biased: WeakSet[nn.Module] = WeakSet()


class _Swap(TorchFunctionMode):
    def __init__(self, module: nn.Module) -> None:
        self._module, (self._checkpoint, _) = module, current_checkpoint()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint that was opened inside the module will be recomputed without this mode, and so on SDPA.
        if func is call.SDPA and not set(types) - {Tensor} and current_checkpoint()[0] is self._checkpoint:
            given = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
            if all(type(x) in (Tensor, nn.Parameter) for x in given) and not is_traced(given[0]):
                func = call.attention
                if _is_a_bias(args[3] if len(args) > 3 else (kwargs or {}).get("attn_mask")):
                    _biased.add(self._module)
        return func(*args, **kwargs or {})


def _is_a_bias(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.is_floating_point() and mask.dim() > 2 and mask.shape[-3] > 1


def forward(module: Any, _: str, /, *args: Any, **kwargs: Any) -> Any:
    """The module's own `forward`. The mode slows every op down, so it is left off where it cannot pay."""
    if not _may_pay(module, args, kwargs):
        return type(module).forward(module, *args, **kwargs)
    with _Swap(module):
        return type(module).forward(module, *args, **kwargs)


def _may_pay(module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> bool:
    x = None if torch.compiler.is_dynamo_compiling() else first_tensor(args, kwargs)
    if x is None or x.is_nested or (type(x) is not Tensor and is_traced(x)) or torch.jit.is_tracing():
        return False
    if not choice.is_steered():
        # Either of the first two dimensions may count the tokens.
        work = x.numel() * max(x.shape[:2]) if x.dim() == 3 else inf
        margin = 1 if torch.is_grad_enabled() else _MARGIN_IN_INFERENCE
        if not x.is_cpu or work < choice.UNMASKED * margin or work < choice.least_work(active_dtype(x)):
            return False
        # A checkpoint's recomputation must take the path that its forward pass took.
        if as_in_the_forward_pass(vars(module), module in _biased):
            return False
    return not is_traced(x) and not _has_a_users_mode() and _Swap not in map(type, _function_modes())


def are_calls_intercepted() -> bool:
    """Whether a mode or a `torch.func` transform would see that an op was replaced, or that its input was cut."""
    return bool(dispatch_modes() or in_func_transform() or _has_a_users_mode())


def _has_a_users_mode() -> bool:
    """Whether a function mode may be waiting for a call that we replace. One that sets a default device is not."""
    return any(type(each) is not _Swap and type(each).__name__ != "DeviceContext" for each in _function_modes())
