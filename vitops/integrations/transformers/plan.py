"""Which methods of a tower's modules are replaced, and by what."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from vitops.integrations.transformers import overrides, parts
from vitops.integrations.transformers import tower as tower_forward
from vitops.integrations.transformers.families import Tower


@dataclass(frozen=True)
class Replacement:
    module: nn.Module
    method: str
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()

    def apply(self) -> None:
        stock = inspect.signature(getattr(self.module, self.method))
        method = overrides.override(self.module, self.method, self.function, *self.args)
        # Trainers and exporters read `forward`'s signature. Annotations are left out: not all of them pickle.
        bare = [parameter.replace(annotation=parameter.empty) for parameter in stock.parameters.values()]
        method.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]


def blocks(tower: Tower) -> list[nn.Module]:
    return list(tower.module.get_submodule(tower.family.blocks).children())


def replacements(tower: Tower) -> Iterator[Replacement]:
    module, family = tower.module, tower.family
    parameters = inspect.signature(tower.stock_class.forward).parameters.values()
    positional = tuple(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)[1:]
    yield Replacement(module, "forward", tower_forward.forward, (family, positional, tower_forward.OutputHooks(module)))
    if family.resampler:
        yield Replacement(module.get_submodule(family.resampler), "forward", parts.resample_per_image)
    for child in module.modules():
        if _descends_from(child, "VisionAttention"):
            yield Replacement(child, "forward", parts.attention, (family.attention,))
        elif _descends_from(child, "VisionRotaryEmbedding"):
            yield Replacement(child, "forward", parts.rotary_tables)
        elif type(child) in (nn.Conv2d, nn.Conv3d) and _is_plain(child):
            yield Replacement(child, "_conv_forward", parts.patch_projection)


def _descends_from(module: nn.Module, suffix: str) -> bool:
    return any(base.__name__.endswith(suffix) for base in type(module).__mro__)


def _is_plain(convolution: Any) -> bool:
    unpadded = convolution.padding == "valid" or set(convolution.padding) == {0}
    return unpadded and set(convolution.dilation) == {1} and convolution.groups == 1
