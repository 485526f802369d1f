"""Small inputs for the ops."""

import torch

from vitops.testing import _oracle as oracle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def pack(lengths=(5, 3), dtype=torch.float32, head_size=8, device=DEVICE):
    """q, k and v as views of one tensor, and their offsets."""
    generator = torch.Generator().manual_seed(sum(lengths))
    qkv = torch.randn(sum(lengths), 3, 2, head_size, generator=generator, device="cpu").to(device, dtype)
    return *qkv.unbind(1), torch.tensor([0, *lengths], device=device).cumsum(0)


def tables(tokens=8, pairs=4, dtype=torch.float32, device=DEVICE):
    angles = torch.arange(tokens * pairs, device=device).view(tokens, pairs).to(dtype)
    return angles.cos(), angles.sin()


def assert_right(out, q, k, v, lengths=(5, 3), **options):
    exact, _ = oracle.attention(q.double(), k.double(), v.double(), lengths, lengths, **options)
    # In half precision, kernels round the weights before they multiply them by v.
    tolerance = {"rtol": 0, "atol": torch.finfo(q.dtype).eps * v.abs().max().item()} if q.element_size() == 2 else {}
    torch.testing.assert_close(out, exact.to(q.dtype), **tolerance)
