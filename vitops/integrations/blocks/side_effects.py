"""What a pass of a block may change besides its outputs, so that a proof can see such a change and undo it."""

import copy
import inspect
import logging
import random
from collections import OrderedDict
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from vitops.integrations.source import shared_variables


class RandomState:
    """That of Python, of the CPU, and of the device of `x`."""

    def __init__(self, x: Tensor) -> None:
        self._python, self._cpu, self._device = random.getstate(), torch.get_rng_state(), get_device_states(x)
        self._device_type = x.device.type

    def restore(self) -> None:
        random.setstate(self._python)
        torch.set_rng_state(self._cpu)
        set_device_states(*self._device, device_type=self._device_type)

    def as_leaves(self) -> list[Any]:
        return [self._python, self._cpu, *self._device[1]]


class SharedState:
    """The globals and class attributes that a block names, and what they hold. A copy of it has the same ones."""

    def __init__(self, block: nn.Module) -> None:
        self._variables = [each for kind in {type(each) for each in block.modules()} for each in shared_variables(kind)]
        self._values = self.values()
        held = [each for each in held_by(*self._values) if _may_hold(each)]
        holders: list[Any] = [*held, *(getattr(each, "__dict__", None) for each in held)]
        self._contents = [(each, copy.copy(each)) for each in holders if type(each) in (dict, list, OrderedDict)]

    def values(self) -> list[Any]:
        return [vars(owner).get(name) for owner, name in self._variables]

    def restore(self) -> None:
        for (owner, name), before, now in zip(self._variables, self._values, self.values(), strict=True):
            if now is not before:
                setattr(owner, name, before)
        for holder, before in self._contents:
            if list(map(id, _items(holder))) != list(map(id, _items(before))):
                holder.clear()
                holder.extend(before) if isinstance(holder, list) else holder.update(before)


def held_by(*roots: Any) -> list[Any]:
    """Every object that these hold, through containers and attributes."""
    found, seen = list(roots), set()
    for each in found:  # The list grows as we go.
        if id(each) not in seen and _may_hold(each):
            seen.add(id(each))
            found += [*_items(each), *getattr(each, "__dict__", {}).values()]
    return found


def _may_hold(value: Any) -> bool:
    return not isinstance(value, Tensor | type | ModuleType | logging.Logger) and not inspect.isroutine(value)


def _items(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else ()
