"""Inductor settings under which one graph serves every size.

On a CPU, Inductor sums up to 4,096 float32 terms in one way and more in another, and guards on which.
A bias's or a norm's gradient sums over the tokens, so training would compile again for a large image.
A float64 sum needs no such care, and no guard.
"""

from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files


def with_size_independent_sums(compile_options: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile`'s keywords with our pass added. The caller's own Inductor options win."""
    if compile_options.get("backend", "inductor") != "inductor":
        return compile_options
    keywords = dict(compile_options)
    # `torch.compile` takes a mode or options, not both.
    mode_options = torch._inductor.list_mode_options(keywords.pop("mode", None) or "default")
    keywords["options"] = {
        "post_grad_custom_post_pass": _WidenSums(),
        **mode_options,
        **(keywords.get("options") or {}),
    }
    return keywords


class _WidenSums(CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList):
            terms, dims, total = node.args[0].meta["val"], node.args[1], node.meta["val"]
            if terms.is_cpu and terms.is_floating_point() and any(type(terms.shape[d]) is not int for d in dims or ()):
                with graph.inserting_before(node):
                    wide = graph.call_function(node.target, node.args, {**node.kwargs, "dtype": torch.float64})
                wide.meta["val"] = total.double()
                node.target = torch.ops.prims.convert_element_type.default
                node.args, node.kwargs = (wide, total.dtype), {}

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))
