"""Step 1 outside a graph: while a module runs, its calls of SDPA go to `attention`."""

from collections.abc import Callable
from math import inf
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitops.integrations.arguments import first_tensor
from vitops.integrations.attention import call, choice
from vitops.integrations.records import note_attention
from vitops.integrations.watching import (
    FUNCTION_MODES,
    as_in_the_forward_pass,
    current_checkpoint,
    function_modes,
    is_traced,
    why_watched,
)
from vitops.ops.autocast import active_dtype

SWAPPED = "swapped"  # the state of a module whose only override is `forward` below

# In inference the mode takes about 0.3 ms of a pass, since the caches are cold. So a call must be this much larger.
_MARGIN_IN_INFERENCE = 3
# A module that has given SDPA a bias for each head, as Swin's and T5's do, would pay that in every pass for nothing.
_biased: WeakSet[nn.Module] = WeakSet()

# A step's input does not show how long its cache is, so this counts the numbers that each module has been given since
# its last prompt. From so many on, our kernel wins back the mode's time. SDPA is several times as fast in float32.
_cached: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
_LONG_CACHE, _LONG_CACHE_IN_FLOAT32 = 1 << 17, 1 << 19


class _Swap(TorchFunctionMode):
    def __init__(self, module: nn.Module) -> None:
        self._module, (self.checkpoint, _) = module, current_checkpoint()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A checkpoint that was opened inside the module will be recomputed without this mode, and so on SDPA.
        if func is call.SDPA and not set(types) - {Tensor} and current_checkpoint()[0] is self.checkpoint:
            given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            if all(type(x) in (Tensor, nn.Parameter) for x in given) and not is_traced(given[0]):
                if _is_a_bias(args[3] if len(args) > 3 else kwargs.get("attn_mask"), given[0]):
                    _biased.add(self._module)
                out = call.on_our_op(args, kwargs)
                note_attention(self._module, out if isinstance(out, str) else None)
                if not isinstance(out, str):
                    return out
        return func(*args, **kwargs)


def _is_a_bias(mask: Any, query: Tensor) -> bool:
    return isinstance(mask, Tensor) and mask.is_floating_point() and query.dim() > 3 and mask.shape[-3:-2] > (1,)


def forward(module: Any, _: str, /, *args: Any, **kwargs: Any) -> Any:
    """The module's own `forward`. The mode slows every op down, so it is left off where it cannot pay."""
    x = None if torch.compiler.is_dynamo_compiling() else first_tensor(args, kwargs)
    if (
        x is None
        or _is_served_already()
        or x.is_nested
        or (type(x) is not Tensor and is_traced(x))
        or torch.jit.is_tracing()
    ):
        return type(module).forward(module, *args, **kwargs)
    if cause := _why_it_cannot_pay(module, x):
        note_attention(module, cause)
    if cause or is_traced(x):
        return type(module).forward(module, *args, **kwargs)
    with _Swap(module):
        return type(module).forward(module, *args, **kwargs)


def _is_served_already() -> bool:
    """By a mode of ours around the module, unless a checkpoint stands between: its recomputation would lack that."""
    ours = [each for each in function_modes() if type(each).__module__.startswith("vitops.")]
    return bool(ours) and (type(ours[-1]) is not _Swap or ours[-1].checkpoint is current_checkpoint()[0])


def _is_a_step_over_a_long_cache(module: nn.Module, x: Tensor) -> bool:
    if torch.is_grad_enabled() or not x.is_cpu or x.dim() != 3:
        return False
    is_a_step = x.shape[1] == 1
    count = _cached[module] = x.numel() + (_cached.get(module, 0) if is_a_step else 0)
    return is_a_step and count >= (_LONG_CACHE if x.itemsize == 2 else _LONG_CACHE_IN_FLOAT32)


def _why_it_cannot_pay(module: nn.Module, x: Tensor) -> str | None:
    if not choice.is_steered() and not _is_a_step_over_a_long_cache(module, x):
        # Either of the first two dimensions may count the tokens.
        work = x.numel() * max(x.shape[:2]) if x.dim() == 3 else inf
        margin = 1 if torch.is_grad_enabled() else _MARGIN_IN_INFERENCE
        if not x.is_cpu or work < choice.UNMASKED * margin or work < choice.least_work(active_dtype(x)):
            return call.IS_AS_FAST
        if as_in_the_forward_pass(vars(module), module in _biased):
            return call.IS_A_BIAS
    return as_in_the_forward_pass(type(module).forward, why_watched(FUNCTION_MODES))
