"""Causal attention with M-RoPE over packed prompts, as in the text layers of Qwen2.5-VL and Qwen3-VL."""

import torch
from torch import Tensor

import vitops

QWEN2_5_VL = {"sections": (16, 24, 24), "theta": 1e6}
QWEN3_VL = {"sections": (24, 20, 20), "theta": 5e6, "interleaved_sections": True}


def causal_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cu_seqlens: Tensor, rope: dict) -> Tensor:
    """`positions` is `[3, T]`: each token's time, height and width. k and v may have fewer heads than q."""
    cos, sin = vitops.mrope_tables(positions, q.shape[-1], **rope)
    return vitops.rotary_attention(q, k, v, cos, sin, cu_seqlens, causal=True)


if __name__ == "__main__":
    # One prompt of a word, a 2 x 2 image and a word; then one of two words.
    positions = torch.tensor([[0, 1, 1, 1, 1, 3, 0, 1], [0, 1, 1, 2, 2, 3, 0, 1], [0, 1, 2, 1, 2, 3, 0, 1]])
    q, k, v = torch.randn(8, 16, 128), torch.randn(8, 2, 128), torch.randn(8, 2, 128)
    print(list(causal_attention(q, k, v, positions, torch.tensor([0, 6, 8]), QWEN3_VL).shape))
