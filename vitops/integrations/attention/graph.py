"""Step 1 in a compiled graph, where a private op reads the mask and the sizes at run time."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from vitops.integrations.attention import call, choice

_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale"
_library = torch.library.Library("_vitops", "FRAGMENT")
_library.define(f"attention({_ARGUMENTS}) -> Tensor")
_library.define(f"attention_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")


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
    return torch.ops._vitops.attention.default(*cast, sdpa.is_causal, sdpa.scale)  # type: ignore[no-any-return]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    is_grouped = query.shape[1] != key.shape[1]
    # This comes first, since a small call feels each microsecond.
    function = call.SDPA if choice.is_sdpa_faster(query, key, choice.UNMASKED) else call.attention
    out = function(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    is_like_query = out.stride() == query.stride() and out.shape == query.shape and query.stride(3) == 1
    return out if is_like_query else call.with_sdpa_strides(out, query)


def _backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    # The dispatcher turns autograd off around a kernel, and leaving `inference_mode` turns it on again.
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (query, key, value)]
        gradients = torch.autograd.grad(_attention(inputs[0], inputs[1], inputs[2], *rest), inputs, grad)
    return tuple(each.contiguous() for each in gradients)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops._vitops.attention_backward.default(grad, *ctx.saved_tensors, *ctx.options), None, None, None


_library.impl("attention", _attention, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_autograd("_vitops::attention", _gradients, setup_context=_save, lib=_library)


@torch.library.register_fake("_vitops::attention", lib=_library)
def _fake_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    return call.sdpa_output(query, value.shape[3], query.dtype)


@torch.library.register_fake("_vitops::attention_backward", lib=_library)
def _fake_backward(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:3])
