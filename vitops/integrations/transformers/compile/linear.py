"""The linear layers around the blocks, which are not compiled: the patch embedding and the merger."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops._internals.torch import in_forward_mode
from vitops.integrations.transformers import inspection, overrides
from vitops.integrations.transformers.families import Tower
from vitops.integrations.transformers.parts import convolution
from vitops.integrations.transformers.tracing import dispatch_modes, in_func_transform, is_traced
from vitops.kernels.cpu import onednn, products


def speed_up(tower: Tower) -> None:
    in_blocks = set(tower.module.get_submodule(tower.family.blocks).modules())
    for module in tower.module.modules():
        if module in in_blocks or not inspection.has_stock_forward(module) or not products.dtypes_for_onednn():
            continue
        if type(module) is nn.Linear and module.in_features * module.out_features >= onednn.MIN_WEIGHTS:
            overrides.override(module, _forward, nn.Linear.forward)
        elif isinstance(state := overrides.state_of(module), convolution.Convolution):
            state.linear = _linear


def _forward(module: Any, stock_forward: Any, /, input: Tensor) -> Any:
    if type(module).forward is not stock_forward:
        return type(module).forward(module, input)
    return _linear(input, module.weight, module.bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` itself wherever something may be watching for that, or where it would raise."""
    if is_traced(x) or dispatch_modes() or in_func_transform() or in_forward_mode() or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    given = (x, weight) if bias is None else (x, weight, bias)
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_cpu and each.dtype == x.dtype for each in given)
    if not is_plain or x.dtype not in products.dtypes_for_onednn() or torch.overrides.has_torch_function(given):
        return F.linear(x, weight, bias)
    is_dense = all(each.layout == torch.strided and not each.is_nested for each in given)
    if not is_dense or weight.numel() < onednn.MIN_WEIGHTS or x.shape[-1:] != weight.shape[1:]:
        return F.linear(x, weight, bias)
    out: Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias)
    return out.view(*x.shape[:-1], weight.shape[0])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return onednn.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            None if weight is None else _linear(grad, weight.T, None),
            None if x is None else _linear(grad.T, x.T, None),
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )
