"""Step 1 outside a graph: while a module runs, its calls of SDPA go to `attention`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitops._internals.torch import function_modes
from vitops.integrations.arguments import Arguments, first_tensor
from vitops.integrations.attention import call, choice
from vitops.integrations.tracing import current_checkpoint, dispatch_modes, in_func_transform, is_traced
from vitops.ops.autocast import active_dtype

SWAPPED = "swapped"  # This is the state of a module whose only override is `forward` below.

_function_modes = function_modes.or_else(list)


class _Swap(TorchFunctionMode):
    def __init__(self) -> None:
        self._checkpoint, _ = current_checkpoint()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint that was opened inside the module will be recomputed without this mode, and so on SDPA.
        if func is call.SDPA and not set(types) - {Tensor} and current_checkpoint()[0] is self._checkpoint:
            given = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
            if all(type(x) in (Tensor, nn.Parameter) for x in given) and not is_traced(given[0]):
                func = call.attention
        return func(*args, **kwargs or {})


def forward(module: Any, _: str, /, *args: Any, **kwargs: Any) -> Any:
    """The module's own `forward`. The mode costs every op a few microseconds, so it is left off where it cannot pay."""
    if not _may_pay(args, kwargs):
        return type(module).forward(module, *args, **kwargs)
    with _Swap():
        return type(module).forward(module, *args, **kwargs)


def _may_pay(args: tuple[Any, ...], kwargs: Arguments) -> bool:
    x = first_tensor(args, kwargs)
    if x is None or x.is_nested or is_traced(x):
        return False
    # Either of the first two dimensions may count the tokens.
    may_be_large = x.is_cpu and (x.dim() != 3 or x.numel() * max(x.shape[:2]) >= choice.least_work(active_dtype(x)))
    if not (may_be_large or choice.is_steered()):
        return False
    return not _has_a_users_mode() and _Swap not in map(type, _function_modes())


def are_calls_intercepted() -> bool:
    """Whether a mode or a `torch.func` transform would see that an op was replaced, or that its input was cut."""
    return bool(dispatch_modes() or in_func_transform() or _has_a_users_mode())


def _has_a_users_mode() -> bool:
    """Whether a function mode may be waiting for a call that we replace. One that sets a default device is not."""
    return any(type(each) is not _Swap and type(each).__name__ != "DeviceContext" for each in _function_modes())
