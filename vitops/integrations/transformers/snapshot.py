"""Whether anything in a tower has been set, swapped, added or removed since an earlier pass.

To ask costs a small part of what it costs to inspect the tower again. Writes into a tensor are not seen.
"""

from itertools import chain
from operator import is_
from typing import Any

from torch import nn

from vitops.integrations.transformers.inspection import attention_functions


class Snapshot:
    def __init__(self, tower: nn.Module) -> None:
        self._modules = list(tower.modules())
        self._types = list(map(type, self._modules))
        configs = {
            id(each): each for module in self._modules if hasattr(each := vars(module).get("config"), "__dict__")
        }
        attributes = [vars(each) for each in (*self._modules, *configs.values())]
        # Parameters, children, hooks, and such as a LoRA layer's active adapters.
        containers = [value for each in attributes for value in each.values() if isinstance(value, dict | list | set)]
        classes = [vars(base) for base in {base for kind in self._types for base in kind.__mro__}]
        self._empty = [each for each in containers if not each]
        self._views: list[Any] = [each.values() for each in (*attributes, *classes)]
        self._views += [each.values() if isinstance(each, dict) else each for each in containers if each]
        self._views.append(attention_functions().values())
        self._values = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        values = list(chain.from_iterable(self._views))
        is_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return is_same and not any(self._empty) and list(map(type, self._modules)) == self._types
