"""torchao's int8 layers where they run uncompiled, on a processor on which their own product is very slow."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals import torch as internals
from vitops.integrations import overrides
from vitops.integrations.watching import is_traced
from vitops.kernels.cpu import int8, products


def speed_up(model: nn.Module, decoders: Iterable[nn.Module]) -> None:
    left_alone = {each for decoder in decoders for each in decoder.modules()}
    for layer in (each for each in model.modules() if type(each) is nn.Linear and each not in left_alone):
        is_torchao = type(getattr(layer, "weight", None)).__module__.startswith("torchao.")
        if is_torchao and not products.has_fast_int_mm() and not overrides.has_foreign_forward(layer):
            overrides.override(layer, _forward, "torchao")


def _forward(layer: Any, _: str, /, input: Tensor) -> Any:
    if is_traced(input) or not input.is_cpu or internals.dispatch_mode.why_missing():
        return type(layer).forward(layer, input)
    with _our_product()():
        return type(layer).forward(layer, input)


@cache
def _our_product() -> Any:
    """The class of a dispatch mode. Its base is a private name, which is looked up only once it is needed."""

    class OurProduct(internals.dispatch_mode.get()):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is internals.int8_product.get().default:
                return int8.whole_product(args[0], args[1], torch.float32).int()
            return func(*args, **(kwargs or {}))

    return OurProduct
