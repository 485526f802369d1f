"""What the compiler sees of a block: attention and rotary are one opaque call, with no backend in it."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import vitops
from tests.support.towers import make_inputs, make_tower, run

expecttest = pytest.importorskip("expecttest")

# Their number and kind vary between torch versions, and they compute nothing.
VIEWS = {"view", "_unsafe_view", "t", "detach", "alias", "slice", "select", "sym_size"}


def block_graphs():
    """The ops of the block's forward graph and backward graph."""
    listings = []

    def record(module, _):
        nodes = [node for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
        listings.append([str(node.target) for node in nodes if node.target._opname not in VIEWS])
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    tower = vitops.compile(make_tower(), backend=aot_autograd(fw_compiler=record))
    run(tower, make_inputs(tower)).pooler_output.sum().backward()
    return listings


def test_block_graph():
    forward, backward = block_graphs()
    expecttest.assert_expected_inline(
        "\n".join(forward),
        """\
aten.pow.Tensor_Scalar
aten.mean.dim
aten.add.Tensor
aten.rsqrt.default
aten.mul.Tensor
aten.mul.Tensor
aten.addmm.default
aten.split_with_sizes.default
vitops.rotary_attention.default
aten.addmm.default
aten.add.Tensor
aten.pow.Tensor_Scalar
aten.mean.dim
aten.add.Tensor
aten.rsqrt.default
aten.mul.Tensor
aten.mul.Tensor
aten.addmm.default
aten.silu.default
aten.addmm.default
aten.mul.Tensor
aten.addmm.default
aten.add.Tensor""",
    )
    expecttest.assert_expected_inline(
        "\n".join(op for op in backward if op.startswith("vitops")), """vitops.rotary_attention_backward.default"""
    )
