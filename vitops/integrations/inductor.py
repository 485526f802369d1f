"""What `vitops.compile` adds to Inductor: two kinds of CPU op run in a wider dtype, and are then rounded once.

- Sums over the tokens, in float64. Inductor adds up to 4,096 float32 terms in one way and more in another,
  and guards on which. So a bias's or a norm's gradient would compile again for a large image.
- Half-precision matrix products, in float32, where this processor does those faster. PyTorch sums them in
  float32 either way.
"""

from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from vitops._internals import torch as internals
from vitops.kernels.cpu import products

_aten = torch.ops.aten
_convert = torch.ops.prims.convert_element_type.default
_ANY_ROW_COUNT = "triton.mix_order_reduction_non_strict_mode"


def with_our_pass(compile_options: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile`'s keywords with the pass added. The caller's own Inductor options win."""
    if compile_options.get("backend", "inductor") != "inductor":
        return compile_options
    base, list_mode_options = internals.graph_pass.or_else(None), internals.mode_options.or_else(None)
    if base is None or list_mode_options is None:
        return compile_options
    keywords = dict(compile_options)
    # `torch.compile` takes a mode or options, not both.
    mode_options = list_mode_options(keywords.pop("mode", None) or "default")
    base.register(_Widen)  # Inductor caches a graph only if its passes are of this class
    ours: dict[str, Any] = {"post_grad_custom_post_pass": _Widen(products.dtypes_slower_than_float32())}
    # Or training on a GPU would compile again at 4,096 patches.
    ours |= {name: True for name in (_ANY_ROW_COUNT,) if name in internals.list_options.or_else(list)()}
    keywords["options"] = ours | mode_options | (keywords.get("options") or {})
    return keywords


class _Widen:
    def __init__(self, product_dtypes: list[torch.dtype]) -> None:
        self._product_dtypes = product_dtypes

    def __call__(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            result = node.meta.get("val")
            if not isinstance(result, torch.Tensor) or not result.is_cpu or not result.is_floating_point():
                continue
            if node.target in (_aten.mm.default, _aten.addmm.default) and result.dtype in self._product_dtypes:
                _widen(graph, node, torch.float32)
            elif node.target is _aten.sum.dim_IntList and _has_any_length(node):
                _widen(graph, node, torch.float64)

    def uuid(self) -> bytes:
        return sha256(Path(__file__).read_bytes() + str(self._product_dtypes).encode()).digest()


def _has_any_length(sum_node: Any) -> bool:
    terms, dims = sum_node.args[:2]
    return any(isinstance(terms.meta["val"].shape[dim], torch.SymInt) for dim in dims or ())


def _widen(graph: Graph, node: Any, dtype: torch.dtype) -> None:
    def add(target: Any, args: Any, kwargs: Any, like: Node) -> Node:
        added = graph.call_function(target, args, kwargs)
        added.meta["val"] = like.meta["val"].to(dtype)
        return added

    with graph.inserting_before(node):
        args = torch.fx.map_arg(node.args, lambda x: add(_convert, (x, dtype), {}, x))
        wide = add(node.target, args, {name: value for name, value in node.kwargs.items() if name != "dtype"}, node)
    node.target, node.args, node.kwargs = _convert, (wide, node.meta["val"].dtype), {}
