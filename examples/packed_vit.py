"""A packed ViT on `torch.ops.vitops` alone: images of any size in one sequence, compiled as one graph."""

import torch
from torch import Tensor, nn

import vitops  # registers the ops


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

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(1, (3, self.heads, -1)).unbind(1)  # views, read in place
        out, _ = torch.ops.vitops.rotary_attention(q, k, v, cos, sin, cu_seqlens)
        x = x + self.proj(out.flatten(1))
        return x + self.mlp(x)


class PackedViT(nn.Module):
    def __init__(self, patch_values: int = 3 * 16 * 16, width: int = 64, heads: int = 2, depth: int = 2) -> None:
        super().__init__()
        self.head_size = width // heads
        self.embed = nn.Linear(patch_values, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))

    def forward(self, patches: Tensor, grid_thw: Tensor) -> Tensor:
        """`patches` is `[T, values]`, row by row; `grid_thw` has each image's frames, rows and columns."""
        positions = torch.ops.vitops.grid_positions(grid_thw, len(patches), merge_size=1)
        cu_seqlens = torch.ops.vitops.grid_cu_seqlens(grid_thw, len(patches), merge_size=1, per_frame=False)
        cos, sin = vitops.axial_tables(positions[:, 1:], self.head_size)
        x = self.embed(patches)
        for block in self.blocks:
            x = block(x, cos, sin, cu_seqlens)
        return x


if __name__ == "__main__":
    model = torch.compile(PackedViT(), fullgraph=True, dynamic=True)
    for grid in ([[1, 4, 6], [1, 9, 5]], [[1, 14, 14], [1, 2, 3], [1, 7, 1]]):
        grid_thw = torch.tensor(grid)
        print(grid, "->", list(model(torch.randn(int(grid_thw.prod(1).sum()), 768), grid_thw).shape))
