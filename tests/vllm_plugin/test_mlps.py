"""Which activations the plugin hands to the layer before them. This needs no vLLM."""

import pytest
from torch import nn

from vitops.integrations.vllm.mlps import first_layer_and_activation


class Layer(nn.Linear):
    return_bias = True

    def forward(self, x):
        return super().forward(x), None


class Plain(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.act, self.up, self.down = activation, Layer(4, 4), Layer(4, 4)

    def forward(self, x):
        return self.down(self.act(self.up(x)[0]))[0]


class Gated(Plain):
    def forward(self, x):
        return self.down(self.act(y := self.up(x)[0]) * y)[0]


class Residual(Plain):
    def forward(self, x):
        return x + super().forward(x)


class Twice(Plain):
    def forward(self, x):
        return self.down(self.act(self.act(self.up(x)[0])))[0]


class Bypassed(Plain):
    def forward(self, x):
        return self.down(self.act(y := self.up(x)[0]))[0] + y


@pytest.mark.parametrize(
    ("mlp", "name"),
    [
        (Plain(nn.GELU("tanh")), "gelu_tanh"),
        (Plain(nn.SiLU(inplace=True)), "silu"),
        (Plain(nn.ReLU()), None),
        (Plain(nn.LayerNorm(4)), None),
        *((kind(nn.GELU()), None) for kind in (Gated, Residual, Twice, Bypassed)),
    ],
)
def test_only_a_plain_chain_is_fused(mlp, name):
    assert first_layer_and_activation(mlp, [mlp.up, mlp.down]) == (name and (mlp.up, "act", name))
