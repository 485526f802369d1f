"""Linear layers where they run uncompiled, for the calls in which `F.linear` is slow on this processor."""

from contextlib import nullcontext
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops._internals.torch import without_function_modes
from vitops.integrations import overrides
from vitops.integrations.source import is_library_code
from vitops.integrations.watching import ANY_MODE, as_in_the_forward_pass, is_traced, why_watched
from vitops.kernels.cpu import library, products
from vitops.kernels.cpu.abi import FEW_TOKENS
from vitops.kernels.cpu.linear import MIN_WEIGHTS, faster_product
from vitops.ops.linear import linear, step_product

# Between two large products the caches are cold, and a call of our op then takes about 0.1 ms in Python. To win that
# back, each thread must have this many multiplications: the first where our product is twice as fast, or more.
_MIN_MULTIPLIES, _MIN_MULTIPLIES_FOR_A_SMALL_LEAD = 1 << 23, 48 << 20
# In inference it is enough to have this many weights, which PyTorch packs in every call.
_WIDE = {torch.float32: 256 << 10, torch.bfloat16: 640 << 10}
_PLAIN = Tensor, nn.Parameter
_STOCK_FORWARD = nn.Linear.forward

_without_function_modes = without_function_modes.or_else(nullcontext)


def speed_up(part: nn.Module, has_steps: bool = False) -> int:
    """Returns how many layers gain. One that cannot in its present dtype is left alone, since to ask has a cost.

    `has_steps` says that the part may be called with a few tokens at a time.
    """
    if not is_library_code(_STOCK_FORWARD) or nn.Linear.forward is not _STOCK_FORWARD:
        return 0
    layers = [each for each in part.modules() if type(each) is nn.Linear and _may_gain(each, has_steps)]
    for layer in layers:
        if overrides.state_of(layer) is None and not overrides.has_foreign_forward(layer):
            overrides.override(layer, _forward, _STOCK_FORWARD)
    return count_sped_up(part, has_steps)


def count_sped_up(part: nn.Module, has_steps: bool = False) -> int:
    layers: list[Any] = [each for each in part.modules() if overrides.state_of(each) is _STOCK_FORWARD]
    return sum(type(each.weight) in _PLAIN and _may_gain(each, has_steps) for each in layers)


def _may_gain(layer: nn.Linear, has_steps: bool) -> bool:
    weight, size = getattr(layer, "weight", None), layer.in_features * layer.out_features
    if not isinstance(weight, Tensor) or not (weight.is_cpu or weight.is_meta) or size < MIN_WEIGHTS:
        return False
    if has_steps and weight.dtype in library.DTYPES and products.has_step_kernels():
        return True
    if weight.dtype in products.dtypes_to_reroute():
        return weight.dtype != torch.bfloat16 or size >= _WIDE[torch.bfloat16]
    return weight.dtype in products.dtypes_slower_than_float32()


def _forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    # compressed-tensors takes the function out of a partial, and calls it with the layer and the input alone.
    args = args[1:] if args and args[0] is _STOCK_FORWARD else args
    if torch.compiler.is_dynamo_compiling() or type(layer).forward is not _STOCK_FORWARD or len(args) != 1 or kwargs:
        return type(layer).forward(layer, *args, **kwargs)
    x, weight, bias = args[0], layer.weight, layer.bias
    if type(F.linear) is BuiltinFunctionType and (out := step_product(x, weight, bias)) is not None:
        return out
    # This clears most small calls in the fewest steps.
    outputs = layer.out_features
    is_narrow = outputs * layer.in_features < _WIDE[torch.float32]
    if is_narrow and type(x) is Tensor and not torch.jit.is_tracing() and x.numel() * outputs < _MIN_MULTIPLIES:
        # A step gets here from inside an attention module, where our own function mode is active.
        return (fastest_linear if _is_a_step(x, layer.in_features) else F.linear)(x, weight, bias)
    return fastest_linear(x, weight, bias)


def fastest_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` itself where that is as fast, where something may be watching for it, or where it raises."""
    if not torch.compiler.is_dynamo_compiling() and type(x) is Tensor and type(weight) in _PLAIN:
        # Inside an attention module, our own mode would otherwise be called for each attribute that is read.
        with _without_function_modes():
            if _may_pay(x, weight) and _gains(x, weight, bias):
                try:
                    return linear(x, weight, bias)
                except (TypeError, ValueError):  # `F.linear` takes more, such as a bias that broadcasts.
                    pass
    return F.linear(x, weight, bias)


def _is_a_step(x: Tensor, inputs: int) -> bool:
    return not torch.is_grad_enabled() and x.numel() <= FEW_TOKENS * inputs


def _may_pay(x: Tensor, weight: Tensor) -> bool:
    if torch.jit.is_tracing() or weight.dim() != 2:
        return False
    dtype, multiplies = weight.dtype, x.numel() * weight.shape[0]
    if _is_a_step(x, weight.shape[1]):
        return True
    if dtype not in products.dtypes_to_reroute():
        return dtype in products.dtypes_slower_than_float32() and multiplies >= _MIN_MULTIPLIES
    threads = torch.get_num_threads()
    if not torch.is_grad_enabled() and weight.numel() >= _WIDE[dtype] * threads:
        return True
    least = _MIN_MULTIPLIES if products.is_float32_slow() else _MIN_MULTIPLIES_FOR_A_SMALL_LEAD
    return dtype != torch.bfloat16 and multiplies >= least * threads  # oneDNN's bfloat16 multiplies as fast as we do.


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_plain = x.layout == weight.layout == torch.strided and not x.is_nested and (bias is None or type(bias) in _PLAIN)
    if not is_plain or not x.is_cpu or not x.numel() or not x.dim() or torch.is_autocast_enabled("cpu"):
        return False
    (outputs, inputs), is_by_row = weight.shape, x.stride(-1) == weight.stride(1) == 1
    is_faster = faster_product(x.dtype, x.numel() // x.shape[-1], inputs, outputs, is_by_row) is not None
    is_watched = not isinstance(F.linear, BuiltinFunctionType) or why_watched(ANY_MODE) or is_traced(x)
    return is_faster and not as_in_the_forward_pass(weight, is_watched)
