"""An encoder's linear layers where they run uncompiled, on a processor on which `F.linear` is slow."""

from collections.abc import Iterable
from contextlib import nullcontext
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops._internals.torch import in_forward_mode, without_function_modes
from vitops.integrations import overrides
from vitops.integrations.attention.mode import are_calls_intercepted
from vitops.integrations.tracing import as_in_the_forward_pass, is_traced
from vitops.kernels.cpu import products
from vitops.kernels.cpu.linear import MIN_WEIGHTS, faster_product
from vitops.ops.linear import linear

# To choose a product in Python takes some 20 microseconds, which a smaller one would not win back.
_MIN_MULTIPLIES = 1 << 23
# oneDNN's bfloat16 multiplies as fast as we do, but first packs the weights. From this many on, to save that pays.
_WIDE = 512 * 512
_PLAIN = Tensor, nn.Parameter
_STOCK_FORWARD = nn.Linear.forward

_without_function_modes = without_function_modes.or_else(nullcontext)


def speed_up(encoders: Iterable[nn.Module]) -> None:
    is_replaced = getattr(_STOCK_FORWARD, "__globals__", {}).get("__name__") != nn.Linear.__module__
    if is_replaced or nn.Linear.forward is not _STOCK_FORWARD:
        return
    if not (products.dtypes_to_reroute() or products.dtypes_slower_than_float32()):
        return
    for layer in (each for encoder in encoders for each in encoder.modules() if type(each) is nn.Linear):
        weight = getattr(layer, "weight", None)
        may_gain = isinstance(weight, Tensor) and (weight.is_cpu or weight.is_meta)
        is_free = overrides.state_of(layer) is None and not overrides.has_foreign_forward(layer)
        if may_gain and is_free and layer.in_features * layer.out_features >= MIN_WEIGHTS:
            overrides.override(layer, _forward, _STOCK_FORWARD)


def count_sped_up(encoder: nn.Module) -> int:
    dtypes = *products.dtypes_to_reroute(), *products.dtypes_slower_than_float32()
    weights: list[Any] = [each.weight for each in encoder.modules() if overrides.state_of(each) is _STOCK_FORWARD]
    return sum(type(each) in _PLAIN and each.dtype in dtypes and (each.is_cpu or each.is_meta) for each in weights)


def _forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    # compressed-tensors takes the function out of a partial, and calls it with the layer and the input alone.
    args = args[1:] if args and args[0] is _STOCK_FORWARD else args
    if torch.compiler.is_dynamo_compiling() or type(layer).forward is not _STOCK_FORWARD or len(args) != 1 or kwargs:
        return type(layer).forward(layer, *args, **kwargs)
    return fastest_linear(args[0], layer.weight, layer.bias)


def fastest_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """This is `F.linear` itself where that is as fast, where something may be watching for it, or where it raises."""
    if not torch.compiler.is_dynamo_compiling() and type(x) is Tensor and type(weight) in _PLAIN:
        # Inside an attention module, our own mode would otherwise be called for each attribute that is read.
        with _without_function_modes():
            if _gains(x, weight, bias):
                try:
                    return linear(x, weight, bias)
                except (TypeError, ValueError):  # `F.linear` takes more, such as a bias that broadcasts.
                    pass
    return F.linear(x, weight, bias)


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """The first tests are the quickest, since a small call must lose next to nothing."""
    if not x.is_cpu or weight.dim() != 2 or torch.jit.is_tracing():
        return False
    dtype, (outputs, inputs), is_training = x.dtype, weight.shape, torch.is_grad_enabled()
    is_rerouted = dtype in products.dtypes_to_reroute()
    is_wide = is_rerouted and not is_training and outputs * inputs >= _WIDE
    is_long = x.numel() * outputs >= _MIN_MULTIPLIES and not (is_rerouted and dtype == torch.bfloat16)
    if not (is_wide or is_long) or not inputs or not faster_product(dtype, x.numel() // inputs, inputs, outputs, True):
        return False
    is_plain = x.layout == weight.layout == torch.strided and not x.is_nested and (bias is None or type(bias) in _PLAIN)
    return is_plain and not torch.is_autocast_enabled("cpu") and not as_in_the_forward_pass(weight, _is_watched(x))


def _is_watched(x: Tensor) -> bool:
    if not isinstance(F.linear, BuiltinFunctionType):  # A library has replaced it.
        return True
    return are_calls_intercepted() or in_forward_mode() or is_traced(x)
