"""Things that users do to a tower. Each takes one and changes it in place, and changes its outputs."""

import copy
import sys

import torch

from tests.support.towers import attention_of, blocks_of, mlp_of, rotary_of
from vitops import unpatch
from vitops.integrations.blocks.stacks import find_stacks
from vitops.integrations.transformers.families import find_towers
from vitops.integrations.transformers.layouts.grid import Grid


def subclass(module, name, **methods):
    module.__class__ = type(name, (type(module),), methods)


def edited(output, edit):
    """Some blocks return a tuple."""
    return (edit(output[0]),) if isinstance(output, tuple) else edit(output)


def clamp_frequencies(tower):
    rotary_of(tower).inv_freq.clamp_(max=0.1)


def halve_frequencies(tower):
    rotary_of(tower).inv_freq.mul_(0.5)


def nudge_both_copies_of_the_frequencies(tower):
    for buffer in rotary_of(tower).buffers():
        buffer.mul_(1.003)


def zero_frequencies(tower):
    rotary_of(tower).inv_freq = torch.zeros_like(rotary_of(tower).inv_freq)


def scale_tables(tower):
    rotary_of(tower).attention_scaling = 1.3


def unequal_table_halves(tower):
    stock = type(rotary_of(tower)).recomposition_frequencies

    def recompose(self, angles):
        first, second = stock(self, angles).chunk(2, dim=-1)
        return torch.cat([first, second.roll(1, -1)], dim=-1)

    subclass(rotary_of(tower), "Mirrored", recomposition_frequencies=recompose)


def hook_that_rolls_the_tables(tower):
    rotary_of(tower).register_forward_hook(lambda module, args, tables: tuple(x.roll(1, 0) for x in tables))


def hook_that_rebuilds_scores(tower):
    """As tools that draw attention maps do, with transformers' own rotary function."""

    def hook(module, args, kwargs, output):
        source = vars(sys.modules[find_towers(tower)[0].stock_class.__module__])
        rotate = source.get("apply_rotary_pos_emb_vision") or source["apply_rotary_pos_emb"]
        x = args[0].unflatten(1, (-1, module.head_dim))
        q, k = rotate(x, x.flip(0), *kwargs["position_embeddings"])
        segments = kwargs["cu_seqlens"].shape[0]
        change = (q * k).flatten(1) / segments
        return (output[0] + change, None) if isinstance(output, tuple) else output + change

    attention_of(blocks_of(tower)[0]).register_forward_hook(hook, with_kwargs=True)


def hook_that_joins_segments(tower):
    def hook(module, args, kwargs):
        return args, kwargs | {"cu_seqlens": kwargs["cu_seqlens"][[0, -1]]}

    blocks_of(tower)[0].register_forward_pre_hook(hook, with_kwargs=True)


def hook_on_a_block(tower):
    blocks_of(tower)[0].register_forward_hook(lambda module, args, out: edited(out, lambda x: x - x.mean(-2, True)))


def hook_inside_a_block(tower):
    mlp_of(blocks_of(tower)[1]).register_forward_hook(lambda module, args, output: output.flip(-2))


def replace_an_mlps_forward(tower):
    mlp = mlp_of(blocks_of(tower)[1])
    mlp.forward = lambda x: type(mlp).forward(mlp, x).flip(-2)


def gate_a_block(tower):
    """A subclass with a keyword of its own."""
    block = blocks_of(tower)[1]
    stock = type(block).forward

    def forward(self, hidden_states, *args, gate=0.5, **kwargs):
        return edited(stock(self, hidden_states, *args, **kwargs), lambda x: hidden_states + gate * (x - hidden_states))

    subclass(block, "GatedBlock", forward=forward)


def gate_attention(tower):
    module = attention_of(blocks_of(tower)[1])
    stock = type(module).forward

    def forward(self, hidden_states, *args, **kwargs):
        return stock(self, hidden_states.flip(-1), *args, **kwargs)

    subclass(module, "GatedAttention", forward=forward)


def wrap_a_blocks_forward(tower):
    block = blocks_of(tower)[0]
    inner = block.forward
    block.forward = lambda *args, **kwargs: edited(inner(*args, **kwargs), lambda x: x / 2)


def swap_in_a_stock_block(tower):
    layers = tower.get_submodule(find_towers(tower)[0].family.blocks)
    layers[0] = unpatch(copy.deepcopy(layers[-1]))


def sharpen_attention(tower):
    module = attention_of(blocks_of(tower)[0])
    setattr(module, "scaling" if hasattr(module, "scaling") else "scale", 0.7)


def flip_the_pixels_in_a_subclass(tower):
    stock = type(tower).forward
    subclass(tower, "FlippedTower", forward=lambda self, pixels, **kwargs: stock(self, pixels.flip(-1), **kwargs))


OF_ROTARY = [
    clamp_frequencies,
    halve_frequencies,
    nudge_both_copies_of_the_frequencies,
    zero_frequencies,
    scale_tables,
    unequal_table_halves,
    hook_that_rolls_the_tables,
    hook_that_rebuilds_scores,
    hook_that_joins_segments,
]
OF_ANY_TOWER = [
    hook_on_a_block,
    hook_inside_a_block,
    replace_an_mlps_forward,
    gate_a_block,
    gate_attention,
    wrap_a_blocks_forward,
    swap_in_a_stock_block,
    sharpen_attention,
    flip_the_pixels_in_a_subclass,
]


def general_blocks(model):
    return list(find_stacks(model)[0].blocks.values())


def last_linear_layer(block):
    return [each for each in block.modules() if isinstance(each, torch.nn.Linear)][-1]


def halve_a_weight(model):
    last_linear_layer(general_blocks(model)[0]).weight.data.mul_(0.5)


def double_a_blocks_output(model):
    general_blocks(model)[1].register_forward_hook(lambda module, args, out: edited(out, lambda x: 2 * x))


def flip_a_layers_output(model):
    layer = last_linear_layer(general_blocks(model)[2])
    layer.forward = lambda x: type(layer).forward(layer, x).flip(-2)


def hook_inside_any_block(model):
    last_linear_layer(general_blocks(model)[1]).register_forward_hook(lambda module, args, out: -out)


OF_ANY_ENCODER = [halve_a_weight, double_a_blocks_output, flip_a_layers_output, hook_inside_any_block]


def edits_for(tower):
    if not any(hasattr(module, "inv_freq") for module in tower.modules()):
        return OF_ANY_TOWER
    # The last two read a grid tower's arguments by name.
    return OF_ANY_TOWER + (OF_ROTARY if isinstance(find_towers(tower)[0].family.layout, Grid) else OF_ROTARY[:-2])
