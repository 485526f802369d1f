"""Finds the activation that one of vLLM's linear layers can apply itself."""

import copy
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

from vitops.kernels.linear import activation_probe, name_of_activation


def first_layer_and_activation(mlp: nn.Module, layers: Collection[nn.Module]) -> tuple[Any, str, str] | None:
    """If the module is just one of `layers`, an activation and a layer: the first, the child's name and ours for it.

    Its `forward` runs on an iterator in place of a tensor, to which each child adds its name. Any other step raises.
    """
    children, twin = dict(mlp.named_children()), copy.copy(mlp)
    if not any(each in layers for each in children.values()):
        return None
    vars(twin).update({name: partial(_step, name, each) for name, each in children.items()})
    try:
        first, middle, _ = type(mlp).forward(twin, iter(()))
        function = getattr(children[middle], "forward_native", children[middle])
        has_weights = any(True for _ in children[middle].parameters())
        activation = None if has_weights else name_of_activation(function(activation_probe()))
    except Exception:
        return None
    return (children[first], middle, activation) if activation and children[first] in layers else None


def _step(name: str, child: nn.Module, steps: Iterator[str]) -> Any:
    steps = steps if isinstance(child, nn.Dropout | nn.Identity) else chain(steps, [name])
    return (steps, None) if getattr(child, "return_bias", False) else steps
