"""The products around the blocks, which are not compiled: the patch embedding and the merger."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops._internals.torch import in_forward_mode
from vitops.integrations import overrides
from vitops.integrations.inductor.linear import linear_op
from vitops.integrations.tracing import dispatch_modes, in_func_transform, is_traced
from vitops.integrations.transformers import inspection
from vitops.kernels.cpu import products
from vitops.kernels.cpu.linear import MIN_WEIGHTS


@dataclass
class Convolution:
    stock_forward: Any
    linear: Callable[..., Tensor] | None = None  # This takes the place of `F.linear`.


def convolve(module: Any, state: Convolution, /, input: Tensor) -> Any:
    """A convolution over exactly one kernel's worth of input is a matrix product, and much faster as one."""
    if type(module).forward is state.stock_forward and _is_plain(module):
        weight = module.weight
        if input.dim() == weight.dim() and input.shape[1:] == weight.shape[1:]:
            out = (state.linear or F.linear)(input.flatten(1), weight.flatten(1), module.bias)
            return out.unflatten(1, (-1, *[1] * (input.dim() - 2)))
    return type(module).forward(module, input)


def _is_plain(module: Any) -> bool:
    unpadded = module.padding == "valid" or module.padding == (0,) * len(module.dilation)
    return unpadded and module.dilation == (1,) * len(module.dilation) and module.groups == 1


def speed_up(tower: nn.Module, blocks: nn.Module) -> None:
    """Give the layers outside the blocks the op that compiled blocks use."""
    in_blocks = set(blocks.modules())
    for module in tower.modules():
        if module in in_blocks or not inspection.has_stock_forward(module) or not products.dtypes_to_reroute():
            continue
        if type(module) is nn.Linear and module.in_features * module.out_features >= MIN_WEIGHTS:
            overrides.override(module, _forward, nn.Linear.forward)
        elif isinstance(state := overrides.state_of(module), Convolution):
            state.linear = fastest_linear


def _forward(module: Any, stock_forward: Any, /, input: Tensor) -> Any:
    if type(module).forward is not stock_forward:
        return type(module).forward(module, input)
    return fastest_linear(input, module.weight, module.bias)


def fastest_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """This is `F.linear` itself wherever something may be watching for that, or where it would raise."""
    if is_traced(x) or dispatch_modes() or in_func_transform() or in_forward_mode() or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    given = (x, weight) if bias is None else (x, weight, bias)
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_cpu and each.dtype == x.dtype for each in given)
    if not is_plain or x.dtype not in products.dtypes_to_reroute() or torch.overrides.has_torch_function(given):
        return F.linear(x, weight, bias)
    is_dense = all(each.layout == torch.strided and not each.is_nested for each in given)
    if not is_dense or weight.numel() < MIN_WEIGHTS or x.shape[-1:] != weight.shape[1:]:
        return F.linear(x, weight, bias)
    out: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias)
    return out.view(*x.shape[:-1], weight.shape[0])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        ctx.bias_shape = None if bias is None else bias.shape
        return linear_op(x, weight, bias, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = None if weight is None else fastest_linear(grad, weight.T, None)
        return (
            grad_x,
            None if x is None else fastest_linear(grad.T, x.T, None),
            grad.sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[2] else None,
        )
