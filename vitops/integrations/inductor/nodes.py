"""Reading and writing the nodes of Inductor's graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten
convert = torch.ops.prims.convert_element_type.default


def value(node: Any) -> Any:
    return node.meta["val"]


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def on_cpu(graph: Graph, *targets: Any) -> Iterator[Any]:
    """Yield the calls of `targets`. New nodes go before the one that was last yielded."""
    for node in list(graph.nodes):
        if node.target in targets and isinstance(node.meta.get("val"), torch.Tensor) and value(node).is_cpu:
            with graph.inserting_before(node):
                yield node


def call(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    with next(value(each).fake_mode for each in node.all_input_nodes if isinstance(value(each), torch.Tensor)):
        node.meta["val"] = target(*torch.fx.map_arg(args, value), **kwargs)  # type: ignore[misc]
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
