"""An activation or a residual that follows one of our linear layers is applied by that layer's kernel.

Models and releases of torch spell one activation in many ways, so it is known by its values and not by its nodes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops.integrations.inductor.nodes import aten, call, convert, on_cpu, only_user, value
from vitops.integrations.threads import on_its_own_thread
from vitops.kernels.linear import activation_probe, name_of_activation

# These are all smooth, so two formulas that agree on a wide range agree everywhere.
_SMOOTH = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default, aten.pow.Tensor_Scalar),
    *(aten.exp.default, aten.erf.default, aten.tanh.default, aten.sigmoid.default),
}

# These are the activation and the residual that the op gains, and the nodes that it then stands in for.
_Epilogue = tuple[tuple[str | None, Node | None], list[Node]]

_LINEAR, _INT8_LINEAR = torch.ops.vitops.linear.default, torch.ops.vitops.int8_linear.default
_ARGUMENTS_BEFORE_THE_EPILOGUE = {_LINEAR: 3, _INT8_LINEAR: 7}


def fuse(graph: Graph, dtypes: list[torch.dtype], with_int8: bool) -> None:
    """Float layers are fused only in `dtypes`."""
    for layer in on_cpu(graph, _LINEAR, _INT8_LINEAR):
        missing = _ARGUMENTS_BEFORE_THE_EPILOGUE[layer.target] - len(layer.args)
        if missing < 0 or layer.kwargs or not (value(layer).dtype in dtypes if layer.target is _LINEAR else with_int8):
            continue
        views = [layer]
        while (user := only_user(views[-1])) and user.target in (aten.reshape.default, aten.view.default):
            views.append(user)
        # A residual must have the layer's own shape, which a graph can spell only if one size at most is a symbol.
        shape = [size if isinstance(size, int) else -1 for size in value(layer).shape]
        may_add = len(views) == 1 or (shape.count(-1) <= 1 and 0 not in shape)
        # The compiler's fake mode belongs to this thread, and an activation is told by real values.
        if epilogue := (may_add and _residual_of(views[-1])) or on_its_own_thread(_activation_of, views[-1]):
            (activation, residual), steps = epilogue
            # The residual may be worked out after the layer, so the layer moves to where its epilogue was.
            with graph.inserting_before(steps[-1]):
                if residual is not None and len(views) > 1:
                    residual = call(graph, aten.reshape.default, residual, shape)
                fused = call(graph, layer.target, *layer.args, *[None] * missing, activation, residual)
                for view in views[1:]:
                    fused = call(graph, view.target, fused, *view.args[1:])
            steps[-1].replace_all_uses_with(fused)
            for node in reversed(views + steps):
                graph.erase_node(node)


def _residual_of(start: Node) -> _Epilogue | None:
    total = only_user(start)
    if total is None or total.target is not aten.add.Tensor or total.kwargs or len(total.all_input_nodes) != 2:
        return None
    (residual,) = (each for each in total.all_input_nodes if each is not start)
    ours, theirs = value(start), value(residual)
    if not isinstance(theirs, Tensor) or not theirs.is_cpu or (theirs.dtype, theirs.dim()) != (ours.dtype, ours.dim()):
        return None
    sizes = zip((*ours.shape, *ours.stride()), (*theirs.shape, *theirs.stride()), strict=True)
    return ((None, residual), [total]) if all(is_known(a == b) for a, b in sizes) else None


def _activation_of(start: Node) -> _Epilogue | None:
    """Nothing else may use `start`, or the steps on the way."""
    values: dict[Node, Tensor] = {start: activation_probe()}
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
        if name := name_of_activation(values[node]):
            return (name, None), list(values)[1:]
    return None
