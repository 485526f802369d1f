"""Time Qwen2.5-VL's tower beside the same weights in hand-written blocks, which have no row in our table."""

import argparse
import copy
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from rich.table import Table
from torch import nn

import vitops
from vitops.cli.bench.race import Race, relative_error
from vitops.cli.options import DTYPES
from vitops.cli.output import plain_console
from vitops.cli.towers import random_inputs, random_tower


class Slices(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.norm1, self.norm2, self.mlp, self.heads = stock.norm1, stock.norm2, stock.mlp, stock.attn.num_heads
        self.qkv, self.proj = stock.attn.qkv, stock.attn.proj

    def forward(self, x, cu_seqlens, position_embeddings, **_):
        q, k, v = self.qkv(self.norm1(x)).unflatten(1, (3, self.heads, -1)).unbind(1)
        cos, sin = (each[:, None] for each in position_embeddings)
        q, k = ((each.float() * cos + half_turn(each.float()) * sin).to(x.dtype) for each in (q, k))
        out = self.attend(*(each.transpose(0, 1) for each in (q, k, v)), cu_seqlens)
        x = x + self.proj(out.transpose(0, 1).flatten(1))
        return x + self.mlp(self.norm2(x))

    def attend(self, q, k, v, cu_seqlens):
        spans = [slice(cu_seqlens[i], cu_seqlens[i + 1]) for i in range(len(cu_seqlens) - 1)]
        return torch.cat([F.scaled_dot_product_attention(q[:, at], k[:, at], v[:, at]) for at in spans], dim=1)


class FillsAMask(Slices):
    def attend(self, q, k, v, cu_seqlens):
        mask = q.new_zeros(1, q.shape[1], q.shape[1], dtype=torch.bool)
        for i in range(1, len(cu_seqlens)):
            mask[..., cu_seqlens[i - 1] : cu_seqlens[i], cu_seqlens[i - 1] : cu_seqlens[i]] = True
        return F.scaled_dot_product_attention(q, k, v, mask)


def half_turn(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


class Handwritten(nn.Module):
    """The code around its blocks is stock's, in a function, where vitops does not see its class."""

    def __init__(self, kind, stock):
        super().__init__()
        self.blocks = stock.blocks = nn.ModuleList(map(kind, stock.blocks))
        self.around_the_blocks = stock.__call__

    def forward(self, *inputs):
        return self.around_the_blocks(*inputs)


def prepare(stock, kind, change, inputs):
    tower = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})
    tower = change(Handwritten(kind, tower) if kind else tower)
    return torch.no_grad()(lambda: [tower(*inputs).pooler_output])


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.handwritten_bench", description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    warnings.filterwarnings("error", "vitops")
    torch.set_num_threads(1)
    stock = random_tower(options.depth, DTYPES[options.dtype])
    inputs = random_inputs(stock, [(1, 42, 34), (1, 30, 28)])
    blocks = {"listed": None, "slices": Slices, "a mask": FillsAMask}
    ways = {"stock": nn.Module.eval, "patch": vitops.patch, "compile": vitops.compile}
    contenders = {
        f"{name}, {way}": {"": partial(prepare, stock, kind, change, inputs)}
        for name, kind in blocks.items()
        for way, change in ways.items()
    }
    (expected,) = contenders["listed, stock"][""]()()
    race = Race(torch.device("cpu"), lambda found: relative_error(found[0], expected), 0.05, options.runs, float("inf"))
    results, table = iter(race.run(contenders)), Table("seconds", *ways, box=None)
    for name in blocks:
        table.add_row(name, *(f"{each.seconds:.2f}" if (each := next(results)).seconds else each.note for _ in ways))
    plain_console().print(table)


if __name__ == "__main__":
    main()
