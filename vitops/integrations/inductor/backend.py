"""The backend, which `torch.compile(backend="vitops")` finds through an entry point."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from vitops._internals import torch as internals
from vitops.integrations.attention.graph import swap_attention
from vitops.integrations.inductor import arithmetic, epilogues, int8, linear, quick_start, recompute, slices
from vitops.kernels.cpu import products
from vitops.kernels.cpu.int8 import runs_our_kernel
from vitops.ops import fingerprint

_FIRST_PASS, _JOINT_PASS, _PASS = "joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_post_pass"


def backend(
    graph: GraphModule, inputs: list[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Inductor, with SDPA swapped for our attention and with our pass after the user's own."""
    swap_attention(graph)
    int8.round_with_norms(graph)
    settings = internals.mode_options(mode or "default") | {
        name.replace("-", "_"): value for name, value in (options or {}).items()
    }
    _add_pass(settings, _FIRST_PASS, _FirstPass())
    _add_pass(settings, _PASS, _Pass())
    if any(node.target is torch.ops.vitops.grid_bias_attention.default for node in graph.graph.nodes):
        _add_pass(settings, _JOINT_PASS, _JointPass())
    return internals.inductor(graph, inputs, config_patches=fingerprint.as_option() | settings)  # type: ignore[no-any-return]


def _add_pass(settings: dict[str, Any], option: str, ours: Callable[[Graph], None]) -> None:
    """It runs after the pass that the user has given for this option, in `settings` or in Inductor's config."""
    if base := internals.graph_pass.or_else(None):
        base.register(type(ours))  # Inductor caches a graph only if its passes are of this class.
        users_pass = settings.get(option, getattr(internals.inductor_config.get(), option))
        settings[option] = internals.passes_in_turn(users_pass, ours)


def with_our_attention(name: Any, mode: str | None, options: dict[str, Any], has_few_kinds: bool) -> Any:
    """The backend for a block: the one that the user names, after the swap. Bad settings raise here."""
    settings = {key: value for key, value in (("mode", mode), ("options", options)) if value}
    is_inductor = name in (None, "inductor", "vitops")
    torch.compile(swap_attention, backend="inductor" if is_inductor else name, **settings)  # type: ignore[call-overload]
    if is_inductor:
        return partial(_for_a_block, mode, options, has_few_kinds and not settings)  # Autotuning builds many kernels.
    find = internals.find_backend.or_else(None)
    return name if find is None else partial(_after_the_swap, partial(find(name), **settings))


def _for_a_block(
    mode: str | None, options: dict[str, Any], has_few_kinds: bool, graph: GraphModule, inputs: list[Any]
) -> Any:
    # With `fallback_random`, dropout draws the same numbers as it does in the uncompiled block.
    defaults = {"fallback_random": True} | quick_start.inductor_settings(has_few_kinds)
    return backend(graph, inputs, mode=mode, options=defaults | options)


def _after_the_swap(inner: Callable[..., Any], graph: GraphModule, inputs: list[Any]) -> Any:
    swap_attention(graph)
    return inner(graph, inputs)


class _Pass:
    def __init__(self) -> None:
        """These are part of a graph's key in the cache, so they hold all that the pass asks of the processor."""
        self._widened, self._rerouted = products.dtypes_slower_than_float32(), products.dtypes_to_reroute()
        self._is_float32_slow, self._fuses_int8 = products.is_float32_slow(), runs_our_kernel()
        self._has_int8 = all(name.or_else(None) for name in (internals.int8_product, internals.materialise))

    def __call__(self, graph: Graph) -> None:
        arithmetic.widen_sums(graph)
        linear.to_our_op(graph)
        epilogues.fuse(graph, self._rerouted, self._fuses_int8)
        arithmetic.gelu_by_sigmoid(graph)
        int8.round_once(graph)
        if self._has_int8:
            int8.reroute_torchao(graph)

    def uuid(self) -> str:
        return f"{fingerprint.fingerprint()} {vars(self)}"


class _FirstPass(_Pass):
    def __call__(self, graph: Graph) -> None:
        slices.drop_bounds_of_whole_ones(graph)


class _JointPass(_Pass):
    """It sees the forward and the backward pass as one graph, before they are cut apart."""

    def __call__(self, graph: Graph) -> None:
        recompute.keep_little(graph)
