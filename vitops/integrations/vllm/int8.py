"""`--quantization vitops_int8`: a tower loads its float weights as ever, and its blocks' layers then round them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.platforms import current_platform

from vitops.integrations.int8_weight import Int8Weight
from vitops.integrations.vllm import layers, mlps
from vitops.kernels.cpu import int8 as kernels
from vitops.meta.int8 import LEAST_WIDTH, MAX_CHANNELS

_logger = init_logger("vllm.vitops")
_FLAG = "--quantization vitops_int8"


class Int8Method(LinearMethodBase):
    activation: str | None = None

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("this method takes over a layer that has its weights")

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.weight = Int8Weight(layer.weight)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows, weight = torch.ops.vitops.int8_round.default(x), layer.weight
        out: Tensor = torch.ops.vitops.int8_linear.default(
            *rows, weight.codes, weight.scales, bias, x.dtype, self.activation
        )
        return out


def float_method(config: Any, layer: nn.Module) -> Any:
    """vLLM's own for every layer, since which are a tower's is known only once it is built."""
    if not isinstance(layer, LinearBase):
        return None
    method = UnquantizedLinearMethod()
    stock = method.process_weights_after_loading

    def after_loading(layer: nn.Module) -> None:
        if not config.has_met_a_tower:
            raise ValueError(f"{_FLAG} is for vision and audio towers, and vLLM marks none in this model")
        stock(layer)

    method.process_weights_after_loading = after_loading
    return method


@cache
def install() -> None:
    if cause := kernels.why_slow(torch.device(current_platform.device_type)):
        raise ValueError(f"{_FLAG} would be slower than floats, because {cause}")
    if os.environ.get("VITOPS_VLLM") != "0":
        layers.register()
    stock = SupportsMultiModal._mark_tower_model

    @contextmanager
    def mark_tower_model(model: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with stock(model, vllm_config, *args, **kwargs):
            yield
        if hasattr(vllm_config.quant_config, "has_met_a_tower"):
            vllm_config.quant_config.has_met_a_tower = True
            for name in model._tower_model_names:
                # An adapter adds to a layer's output, so the activation must wait for it.
                _take_over(model.get_submodule(name), name, may_fuse=vllm_config.lora_config is None)

    SupportsMultiModal._mark_tower_model = mark_tower_model


def _take_over(tower: nn.Module, name: str, may_fuse: bool) -> None:
    lists = [each for each in tower.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    blocks = [block for each in lists for block in each if "Attention" in repr([*map(type, block.modules())])]
    inside = dict.fromkeys(each for block in blocks for each in block.modules())
    linear = [each for each in inside if isinstance(each, LinearBase | nn.Linear)]
    taken = [each for each in linear if _can_be_int8(each)]
    for layer in taken:
        layer.quant_method = Int8Method()
    fused = 0
    for module in inside if may_fuse else ():
        if found := mlps.first_layer_and_activation(module, taken):
            layer, child, activation = found
            if not isinstance(layer, RowParallelLinear) and not layer.skip_bias_add:  # Those give a partial sum.
                layer.quant_method.activation, fused = activation, fused + 1
                setattr(module, child, nn.Identity())
    if taken:
        text = "vitops runs %d of the %d linear layers in the blocks of %s in int8, %d with their activation, on %s"
        _logger.info(text, len(taken), len(linear), name, fused, kernels.name_of_kernel())
    elif linear:
        _logger.warning("vitops leaves %s in floats: its blocks do not use vLLM's own linear layers, or are tiny", name)


def _can_be_int8(layer: Any) -> bool:
    if type(getattr(layer, "quant_method", None)) is not UnquantizedLinearMethod or layer.weight.dim() != 2:
        return False
    return bool(min(layer.weight.shape) >= LEAST_WIDTH and layer.weight.shape[1] <= MAX_CHANNELS)
