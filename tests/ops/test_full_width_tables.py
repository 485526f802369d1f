"""transformers' tables, in a model that rotates half of each head, fit the ops' shapes."""

from functools import partial

import pytest
import torch

import vitops
from vitops.testing import _oracle as oracle

X = torch.randn(6, 2, 16, generator=torch.Generator().manual_seed(0))
ANGLES = torch.outer(torch.arange(6.0), 0.3 ** torch.arange(4))
FULL = {"chunk": ANGLES.repeat(1, 2), "::2": ANGLES.repeat_interleave(2, 1)}
WRAPPERS = {
    "rotary": lambda cos, sin: vitops.rotary(X, cos, sin),
    "rotary_qk": lambda cos, sin: vitops.rotary_qk(X, X, cos, sin),
    "rotary_attention": lambda cos, sin: vitops.rotary_attention(X, X, X, cos, sin, torch.tensor([0, 6])),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("remedy", FULL)
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [1, 1, 1, 1, 1, 0]])
def test_the_wrappers_raise(name, remedy, order):
    angles = FULL[remedy][order].requires_grad_()
    with pytest.raises(ValueError, match=rf"full-width.*{remedy}.*torch\.ops\.vitops\.{name}$"):
        WRAPPERS[name](angles.cos(), angles.sin())


class Rotate(torch.nn.Module):
    def forward(self, x, cos, sin):
        return vitops.rotary(x, cos, sin)


def exported(module):
    tokens = {0: torch.export.Dim("tokens")}
    return torch.export.export(module, (X, *torch.rand(2, 6, 8)), dynamic_shapes=[tokens] * 3).module()


@pytest.mark.parametrize("traced", [partial(torch.compile, fullgraph=True, dynamic=True), exported])
def test_a_graph_raises(traced):
    rotate = traced(Rotate())
    for angles in FULL.values():
        with pytest.raises(RuntimeError, match="full-width"):
            rotate(X, angles.cos(), angles.sin())
    for angles in (FULL["chunk"][[3] * 6], torch.cat([ANGLES, ANGLES.flip(0)], 1)):
        cos, sin = angles.cos(), angles.sin()
        torch.testing.assert_close(rotate(X, cos, sin), oracle.rotary(X, cos, sin, False))


@pytest.mark.parametrize(
    ("cos", "sin"),
    [
        (FULL["chunk"][[3] * 6].cos(), FULL["chunk"][[3] * 6].sin()),
        (FULL["chunk"].cos() * torch.arange(8), FULL["chunk"].sin()),
        (ANGLES.flip(0).cos(), ANGLES.flip(0).sin()),
    ],
    ids=["one position", "sin alone repeats", "the last row alone repeats"],
)
def test_what_may_be_chance_passes(cos, sin):
    torch.testing.assert_close(vitops.rotary(X, cos, sin), oracle.rotary(X, cos, sin, False))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_the_raw_op_vmap_and_flash_attns_function_take_them_as_they_are():
    cos, sin = FULL["chunk"].cos(), FULL["chunk"].sin()
    for out in (
        torch.ops.vitops.rotary(X, cos, sin),
        torch.compile(torch.vmap(vitops.rotary), fullgraph=True, backend="eager")(X[None], cos[None], sin[None])[0],
        torch.vmap(vitops.rotary)(X[None], cos[None], sin[None])[0],
        vitops.compat.apply_rotary_emb(X[None], cos, sin)[0],
    ):
        torch.testing.assert_close(out, oracle.rotary(X, cos, sin, False))
