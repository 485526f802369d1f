"""A hand-written packed tower, whose loop over `cu_seqlens` breaks `torch.compile`, and the one call that cures it."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import vitops


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(1, (3, self.heads, -1)).permute(1, 2, 0, 3)  # each [H, T, D]
        images = []
        for i in range(len(cu_seqlens) - 1):
            start, end = cu_seqlens[i], cu_seqlens[i + 1]
            images.append(F.scaled_dot_product_attention(q[:, start:end], k[:, start:end], v[:, start:end]))
        x = x + self.proj(torch.cat(images, dim=1).transpose(0, 1).flatten(1))
        return x + self.mlp(x)


class Tower(nn.Module):
    def __init__(self, width: int = 64, heads: int = 2, depth: int = 4) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))

    def forward(self, x: Tensor, lengths: list[int]) -> Tensor:
        cu_seqlens = torch.tensor([0, *lengths]).cumsum(0)
        for block in self.blocks:
            x = block(x, cu_seqlens)
        return x


@torch.no_grad()
def main(backend: str = "inductor") -> None:
    stock, counters = Tower().eval(), torch._dynamo.utils.counters
    packs = [[24, 45], [196], [6, 7, 100, 30]]
    for name, compile_it in (("torch.compile", torch.compile), ("vitops.compile", vitops.compile)):
        counters.clear()
        tower = compile_it(copy.deepcopy(stock), backend=backend)
        for lengths in packs:
            x = torch.randn(sum(lengths), 64)
            torch.testing.assert_close(tower(x, lengths), stock(x, lengths))
        # After a break inside a loop, Dynamo leaves the whole function uncompiled, and counts it apart.
        breaks = counters["graph_break"].total() + counters["unimplemented"].total()
        print(f"{name}: graph breaks {breaks}, graphs {counters['stats']['unique_graphs']}")


if __name__ == "__main__":
    main()
