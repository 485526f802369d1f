"""Which linear layers of a model can be int8, and why the others cannot."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from vitops.integrations import overrides
from vitops.integrations.decoders import output_heads, possible_decoders
from vitops.integrations.encoders import towers_and_stacks
from vitops.integrations.int8.layer import Int8Linear
from vitops.integrations.int8_weight import is_int8
from vitops.integrations.source import children_whose_weight_is_read
from vitops.meta.int8 import LEAST_WIDTH, MAX_CHANNELS


@dataclass(frozen=True)
class Layer:
    module: nn.Linear
    block: nn.Module
    name: str  # its path inside the block
    why_float: str | None


@dataclass(frozen=True)
class Part:
    """A family's tower, the container of any other stack, or a decoder's output head."""

    module: nn.Module
    layers: list[Layer]
    is_tower: bool = False
    is_decoder: bool = False

    @property
    def is_quantised(self) -> bool:
        return any(is_int8(each.module) for each in self.layers)


def find_parts(model: nn.Module) -> list[Part]:
    towers, stacks = towers_and_stacks(model)
    owners = Counter(id(weight) for each in model.modules() for weight in each.parameters(recurse=False))
    tied = {weight for weight, count in owners.items() if count > 1}

    def layers_of(blocks: Iterable[nn.Module]) -> list[Layer]:
        return list({each.module: each for block in blocks for each in _layers(block, tied)}.values())

    parts = [Part(each.module, layers_of(each.blocks()), is_tower=True) for each in towers]
    decoders = {each.container for each in possible_decoders(stacks, model)}
    parts += [Part(x.container, layers_of(x.blocks.values()), is_decoder=x.container in decoders) for x in stacks]
    # A head that is tied gets int8 weights of its own, and the embedding keeps the floats.
    heads = output_heads(model) if decoders else []
    return parts + [Part(each, _layers(each, set()), is_decoder=True) for each in heads]


def _layers(block: nn.Module, tied: set[int]) -> list[Layer]:
    causes: dict[nn.Module, str] = {}
    for parent in block.modules():
        children = dict(parent.named_children())
        # An adapter is small, and is what gets trained or swapped. peft keeps the layer that it wraps under this name.
        if base := children.get("base_layer"):
            causes |= {each: "it is an adapter" for each in parent.modules() if each is not base}
        kind: type = type(parent)
        read = children_whose_weight_is_read(kind) if children else frozenset()
        for path, each in parent.named_modules() if read else ():
            if not read.isdisjoint(path.split(".")):
                causes.setdefault(each, f"{kind.__name__} reads its weight itself")
    return [
        Layer(each, block, name, None if is_int8(each) else _why_float(each, tied) or causes.get(each))
        for name, each in block.named_modules()
        if isinstance(each, nn.Linear)
    ]


def _why_float(layer: nn.Linear, tied: set[int]) -> str | None:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if type(layer) not in (nn.Linear, Int8Linear):
        return f"it is a {type(layer).__name__}"
    if weight is None:
        return "its weight is computed in each call"
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.element_size() == 1:
        return f"its weight is already quantised or sharded, as {type(weight).__name__} of {weight.dtype}"
    if weight.is_meta:
        return "its weight is offloaded, or not loaded"
    if "forward" in vars(layer) and not overrides.is_ours(layer.forward):
        return "its forward is replaced on the instance"
    if id(weight) in tied:
        return "its weight is tied to another module's"
    if min(weight.shape) < LEAST_WIDTH or weight.shape[1] > MAX_CHANNELS:
        return f"it is under {LEAST_WIDTH} or over {MAX_CHANNELS:,} channels wide"
    bias: nn.Parameter | None = layer.bias
    if weight.shape != (layer.out_features, layer.in_features) or (bias is not None and bias.shape != weight.shape[:1]):
        return "its parameters do not have the shapes that in_features and out_features give"
    return None
