"""Matrix products go to oneDNN, through an op that stands only in the code that Inductor writes."""

import torch
from torch import Tensor
from torch.fx import Graph

from vitops.integrations.inductor.nodes import PRODUCTS, aten, call, on_cpu, replace, value
from vitops.kernels.cpu import onednn

# Inductor would lower oneDNN's own op only for weights that are constants.
_library = torch.library.Library("_vitops", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", onednn.linear, "CPU")


@torch.library.register_fake("_vitops::linear", lib=_library)
def _fake_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def to_onednn(graph: Graph, dtypes: list[torch.dtype]) -> None:
    for node in on_cpu(graph, *PRODUCTS):
        *bias, left, right = node.args
        # One of the three sizes counts the tokens: in a weight's gradient, the one that is summed over.
        widths = [size for size in (*value(left).shape, value(right).shape[1]) if isinstance(size, int)]
        is_wide = len(widths) >= 2 and widths[-1] * widths[-2] >= onednn.MIN_WEIGHTS
        is_plain = not node.kwargs and all(value(each).shape == value(right).shape[1:] for each in bias)
        if value(node).dtype in dtypes and is_wide and is_plain:
            weight = call(graph, aten.permute.default, right, [1, 0])
            replace(node, call(graph, torch.ops._vitops.linear.default, left, weight, *(bias or [None])))
