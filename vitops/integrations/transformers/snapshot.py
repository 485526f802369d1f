"""Whether anything in a tower has been set, swapped, added, removed or moved since a CUDA graph recorded it.

It keeps no module and no tensor alive. Writes into a tensor are not seen, and a replay has no need to see them.
"""

import weakref
from itertools import chain
from typing import Any

from torch import Tensor, nn

from vitops.integrations.int8_weight import Int8Weight
from vitops.integrations.transformers.implementations import attention_functions


class Snapshot:
    def __init__(self, tower: nn.Module) -> None:
        modules = list(tower.modules())
        configs = {id(each): each for module in modules if hasattr(each := vars(module).get("config"), "__dict__")}
        # Dynamo's first compilation edits `nn.Module` itself, which would cost the first graphs.
        classes = {base for each in modules for base in type(each).__mro__} - {nn.Module}
        owners = [*modules, *configs.values(), *classes]
        self._owners = list(map(weakref.ref, owners))
        # These hold parameters, children, hooks, and such as a LoRA layer's active adapters.
        containers = [
            (index, name, value)
            for index, owner in enumerate(owners)
            for name, value in vars(owner).items()
            if isinstance(value, dict | list | set) and not isinstance(owner, type)
        ]
        self._empty = [value for _, _, value in containers if not value]
        self._filled = [(index, name) for index, name, value in containers if value]
        values = self._values(owners)
        self._ids = list(map(id, values))
        # An id tells objects apart only while they live, so each is either watched or kept.
        self._watched = [weakref.ref(each) for each in values if type(each).__weakrefoffset__]
        self._kept = [each for each in values if not type(each).__weakrefoffset__ and not isinstance(each, dict | list)]
        self._tensors = [place for place, each in enumerate(values) if type(each) in (Tensor, nn.Parameter)]
        self._int8 = [place for place, each in enumerate(values) if type(each) is Int8Weight]
        self._addresses = self._addresses_in(values)

    def is_current(self) -> bool:
        owners = [each() for each in self._owners]
        if any(each() is None for each in self._watched) or any(each is None for each in owners) or any(self._empty):
            return False
        values = self._values(owners)
        # A cast or a move gives a weight new memory, and leaves it the same object.
        return list(map(id, values)) == self._ids and self._addresses_in(values) == self._addresses

    def _addresses_in(self, values: list[Any]) -> list[int]:
        return [values[i].data_ptr() for i in self._tensors] + [values[i].codes.data_ptr() for i in self._int8]

    def _values(self, owners: list[Any]) -> list[Any]:
        attributes = list(map(vars, owners))
        containers = [*attributes, *[attributes[index].get(name) or () for index, name in self._filled]]
        contents = [
            dict.values(each) if isinstance(each, dict) else each.values() if hasattr(each, "values") else each
            for each in containers
        ]
        return [*map(type, owners), *attention_functions().values(), *chain.from_iterable(contents)]
