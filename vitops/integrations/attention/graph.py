"""Step 1 in a compiled graph, where `masked_attention` reads the mask and the sizes at run time."""

from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from vitops.integrations.attention import call, capped, choice, ops, step
from vitops.ops.autocast import to_active_dtype


def swap_attention(graph: GraphModule) -> None:
    """Put `in_graph` in the place of SDPA in Dynamo's graph, and in those that it holds, such as a checkpoint's."""
    for node in _calls_of_sdpa(graph):
        node.target = in_graph
        node.graph.owning_module.recompile()


def why_sdpa_stays(graph: GraphModule) -> str | None:
    """Why a call in Dynamo's graph will not reach our op, as far as its shapes tell."""
    calls = (call.parsed(*map_arg((each.args, each.kwargs), _example)) for each in _calls_of_sdpa(graph))  # type: ignore[misc]
    return next(filter(None, (each and _why_sdpa(each) for each in calls)), None)


def _calls_of_sdpa(graph: GraphModule) -> list[Any]:
    graphs = [each.graph for each in graph.modules() if isinstance(each, GraphModule)]
    nodes = [node for each in graphs for node in each.find_nodes(op="call_function", target=call.SDPA)]
    return [node for node in nodes if not any(map(_is_subclass, node.all_input_nodes))]


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_subclass(node: Node) -> bool:
    return isinstance(value := _example(node), Tensor) and type(value).__name__ != "FakeTensor"


def _why_sdpa(given: call.Sdpa) -> str | None:
    mask = given.attn_mask
    if given.is_a_step() and not choice.is_sdpa_wanted() and not (mask is not None and mask.requires_grad):
        return None
    sdpa = given.with_heads()
    if cause := sdpa.why_unsuited():
        return cause
    if (mask := sdpa.attn_mask) is None:
        return call.IS_AS_FAST if choice.starts_too_small(sdpa.query, sdpa.key) else None
    # The op would take this call for a fused one, whose gradients differ where floats hide all of a query's keys.
    looks_fused = sdpa.is_fused() and not given.is_fused()
    return call.IS_NO_PATTERN if looks_fused and mask.is_floating_point() and sdpa.needs_gradients() else None


def in_graph(*args: Any, **kwargs: Any) -> Tensor:
    """`call.attention`, in a form that a compiler can trace whatever the mask and the sizes turn out to be."""
    if (given := call.parsed(args, kwargs)) is None or _why_sdpa(given):
        return call.SDPA(*args, **kwargs)  # type: ignore[no-any-return]
    # This op's backward pass repeats the forward one, which that of `varlen_attention` has no need to do.
    if given.attn_mask is None and given.needs_gradients():
        return call.attention(*args, **kwargs)
    given = given.cast()
    cast = [x if x is None else to_active_dtype(x) for x in given.with_heads()[:4]]
    out: Tensor = ops.masked_attention(*cast, given.is_causal, given.scale)
    out = out.flatten(0, 4 - given.query.dim())
    return out if given.is_fused() else out.contiguous()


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
    is_small = choice.is_sdpa_faster(query, key, choice.UNMASKED) and not step.may_pay(query, key)
    function = call.SDPA if is_small else call.attention
    out = function(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    return call.with_sdpa_strides(out, query, key, value)
