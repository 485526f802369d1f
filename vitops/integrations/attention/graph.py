"""Step 1 in a compiled graph, where `masked_attention` reads the mask and the sizes at run time."""

from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from vitops.integrations.attention import call, capped, choice, ops
from vitops.ops.autocast import to_active_dtype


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
    if sdpa is not None and sdpa.attn_mask is None and choice.starts_too_small(sdpa.query, sdpa.key):
        return call.SDPA(*args, **kwargs)
    # This op's backward pass repeats the forward one, which that of `varlen_attention` has no need to do.
    if sdpa is None or (sdpa.attn_mask is None and sdpa.needs_gradients()):
        return call.attention(*args, **kwargs)
    cast = [x if x is None else to_active_dtype(x) for x in sdpa[:4]]
    return ops.masked_attention(*cast, sdpa.is_causal, sdpa.scale)  # type: ignore[no-any-return]


def run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The kernel of the op `masked_attention`."""
    if softcap and mask is not None:
        return capped.attention(query, key, value, mask, scale, softcap).transpose(1, 2)
    is_grouped = query.shape[1] != key.shape[1]
    # This comes first, since a small call feels each microsecond.
    function = call.SDPA if choice.is_sdpa_faster(query, key, choice.UNMASKED) else call.attention
    out = function(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    return call.with_sdpa_strides(out, query, key, value)
