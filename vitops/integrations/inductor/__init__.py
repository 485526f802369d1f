"""What `vitops.compile` adds to Inductor: a pass over a block's CPU ops, forward and backward."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from torch.fx import Graph

from vitops._internals import torch as internals
from vitops.integrations.inductor import gelu, int8, linear, widen
from vitops.kernels.cpu import products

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
    base.register(_Pass)  # Inductor caches a graph only if its passes are of this class
    ours: dict[str, Any] = {"post_grad_custom_post_pass": _Pass()}
    if _ANY_ROW_COUNT in internals.list_options.or_else(list)():
        ours[_ANY_ROW_COUNT] = True  # or training on a GPU would compile again at 4,096 patches
    keywords["options"] = ours | mode_options | (keywords.get("options") or {})
    return keywords


class _Pass:
    def __init__(self) -> None:
        self._widened, self._for_onednn = products.dtypes_slower_than_float32(), products.dtypes_for_onednn()
        self._has_int8 = all(name.or_else(None) for name in (internals.int8_product, internals.materialise))

    def __call__(self, graph: Graph) -> None:
        widen.sums(graph)
        widen.products(graph, self._widened)
        linear.to_onednn(graph, self._for_onednn)
        gelu.by_sigmoid(graph)
        if self._has_int8:
            int8.to_onednn(graph)

    def uuid(self) -> bytes:
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        return sha256(b"".join(sources) + str(vars(self)).encode()).digest()
