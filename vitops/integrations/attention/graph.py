"""Step 1 in a compiled graph, where a private op reads the mask and the sizes at run time."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vitops.integrations.attention import call, choice, recomputed


def swap_attention(graph: GraphModule) -> None:
    """Put `in_graph` in the place of SDPA in Dynamo's graph, and in those that it holds, such as a checkpoint's."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=call.SDPA):
                if not any(map(_is_subclass, node.all_input_nodes)):
                    node.target = in_graph
            module.recompile()


def _is_subclass(node: Node) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, Tensor) and type(value).__name__ != "FakeTensor"


def in_graph(*args: Any, **kwargs: Any) -> Tensor:
    """`call.attention`, in a form that a compiler can trace whatever the mask and the sizes turn out to be."""
    sdpa: Any = call.if_it_suits(*args, **kwargs)
    # The private op's backward pass repeats the forward one, which the public op has no need to do.
    if sdpa is None or (sdpa.attn_mask is None and torch.is_grad_enabled() and any(x.requires_grad for x in sdpa[:3])):
        return call.attention(*args, **kwargs)
    cast = [x if x is None else x.to(choice.autocast_dtype(x)) for x in sdpa[:4]]
    return _op(*cast, sdpa.is_causal, sdpa.scale)  # type: ignore[no-any-return]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    is_grouped = query.shape[1] != key.shape[1]
    # This comes first, since a small call feels each microsecond.
    function = call.SDPA if choice.is_sdpa_faster(query, key, choice.UNMASKED) else call.attention
    out = function(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    is_like_query = out.stride() == query.stride() and out.shape == query.shape and query.stride(3) == 1
    return out if is_like_query else call.with_sdpa_strides(out, query)


_op = recomputed.define(
    "attention",
    "Tensor? mask, bool is_causal, float? scale",
    _attention,
    lambda query, key, value, *rest: call.sdpa_output(query, value.shape[3], query.dtype),
)
