"""An activation that follows one of our linear layers is applied by that layer's kernel.

Models and releases of torch spell one activation in many ways, so it is known by its values and not by its nodes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vitops._internals.torch import without_dispatch_modes
from vitops.integrations.inductor.linear import linear_op
from vitops.integrations.inductor.nodes import aten, call, convert, on_cpu, replace, value
from vitops.kernels.cpu import int8
from vitops.kernels.cpu.activations import ACTIVATIONS

# These are all smooth, so two formulas that agree on a wide range agree everywhere.
_SMOOTH = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default, aten.pow.Tensor_Scalar),
    *(aten.exp.default, aten.erf.default, aten.tanh.default, aten.sigmoid.default),
}

_library = torch.library.Library("_vitops", "FRAGMENT")
_library.define(
    "int8_linear(Tensor codes, Tensor scales, Tensor zero_points, Tensor weight, Tensor weight_scales, Tensor? bias, "
    "ScalarType dtype, int activation) -> Tensor"
)
_library.impl("int8_linear", int8.linear, "CPU")


@torch.library.register_fake("_vitops::int8_linear", lib=_library)
def _fake_int8_linear(*arguments: Any) -> Any:
    return torch.ops.vitops.int8_linear.default(*arguments[:-1])


def fuse(graph: Graph, dtypes: list[torch.dtype], with_int8: bool) -> None:
    """Float layers are fused only in `dtypes`."""
    if without_dispatch_modes.or_else(None) is None:
        return
    for layer in on_cpu(graph, linear_op, torch.ops.vitops.int8_linear.default):
        is_float = layer.target is linear_op
        is_ours = value(layer).dtype in dtypes and value(layer.args[1]).stride(1) == 1 if is_float else with_int8
        start = layer
        while len(start.users) == 1 and (user := next(iter(start.users))).target in (
            aten.reshape.default,
            aten.view.default,
        ):
            start = user
        if is_ours and not layer.kwargs and (found := _activation_of(start)):
            activation, formula = found
            formula[-1].replace_all_uses_with(start)
            for node in reversed(formula):
                graph.erase_node(node)
            fused = linear_op if is_float else torch.ops._vitops.int8_linear.default
            replace(layer, call(graph, fused, *layer.args, activation))


def _activation_of(start: Node) -> tuple[int, list[Node]] | None:
    """Its number and its nodes, if nothing else uses `start` or the steps on the way."""
    with torch.autocast("cpu", enabled=False), without_dispatch_modes():
        probe = torch.linspace(-20, 20, 801, dtype=torch.float64, device="cpu")
        values: dict[Node, Tensor] = {start: probe}
        for node in start.graph.nodes:
            is_cast = node.target is convert and value(node).dtype in (torch.float32, value(start).dtype)
            is_step = (is_cast or node.target in _SMOOTH) and set(node.all_input_nodes) <= values.keys()
            if not is_step or not node.all_input_nodes:
                continue
            is_closed_by_it = all(user in values or user is node for each in values for user in each.users)
            args: Any = torch.fx.map_arg(node.args, values.__getitem__)
            values[node] = args[0] if is_cast else node.target(*args, **node.kwargs)
            if not is_closed_by_it or value(node).dtype != value(start).dtype:
                continue
            for number, activation in list(enumerate(ACTIVATIONS))[1:]:
                if torch.allclose(values[node], activation(probe), rtol=1e-8, atol=1e-8):
                    return number, list(values)[1:]
    return None
