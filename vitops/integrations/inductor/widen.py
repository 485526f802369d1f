"""Two kinds of CPU op run in a wider dtype, and are then rounded once."""

from typing import Any

import torch
from torch.fx import Graph

from vitops.integrations.inductor.nodes import PRODUCTS, aten, call, convert, on_cpu, value


def sums(graph: Graph) -> None:
    """Those over the tokens, in float64.

    Inductor adds up to 4,096 float32 terms in one way and more in another, and guards on which. So a bias's or a
    norm's gradient would compile again for a large image.
    """
    for node in on_cpu(graph, aten.sum.dim_IntList):
        terms, dims = node.args[:2]
        if value(node).is_floating_point() and any(
            isinstance(value(terms).shape[dim], torch.SymInt) for dim in dims or ()
        ):
            _widen(graph, node, torch.float64)


def products(graph: Graph, dtypes: list[torch.dtype]) -> None:
    """In float32, which this processor multiplies faster than `dtypes`. PyTorch sums them in float32 either way."""
    for node in on_cpu(graph, *PRODUCTS):
        if value(node).dtype in dtypes:
            _widen(graph, node, torch.float32)


def _widen(graph: Graph, node: Any, dtype: torch.dtype) -> None:
    args: Any = torch.fx.map_arg(node.args, lambda x: call(graph, convert, x, dtype))
    wide = call(graph, node.target, *args, **{name: each for name, each in node.kwargs.items() if name != "dtype"})
    node.target, node.args, node.kwargs = convert, (wide, value(node).dtype), {}
