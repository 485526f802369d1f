"""The int8 ops in float64, from their definition in docs/ops.md. It shares no code with a kernel."""

import math

import torch
from scipy.linalg import hadamard


def rotation(channels):
    """A matrix of `[channels, width]`."""
    width = min(odd << power for odd in range(1, 16, 2) for power in range(4, 17) if odd << power >= channels)
    block = math.gcd(width, 1 << 16)
    angles = torch.outer(*[torch.arange(width // block, dtype=torch.float64)] * 2) * (2 * math.pi * block / width)
    mixing = torch.kron(angles.cos() + angles.sin(), torch.from_numpy(hadamard(block, float))) / math.sqrt(width)
    hashes = [index * 0x4F1BBCDD % 2**32 for index in range(channels)]
    signs = [-1 if (each ^ each >> 15) * 0x2C1B3C6D % 2**32 >= 2**31 else 1 for each in hashes]
    return torch.tensor(signs)[:, None] * mixing[:channels]


def assert_rounded(x, codes, scales, zero_points):
    """Each value is within half a step, and 255 steps span the row and zero."""
    exact = x.cpu().double() @ rotation(x.shape[-1])
    steps = scales.cpu().double()[..., None]
    span = exact.amax(-1, keepdim=True).clamp(min=0) - exact.amin(-1, keepdim=True).clamp(max=0)
    torch.testing.assert_close(steps, span / 255, rtol=1e-5, atol=1e-30)
    assert ((codes.cpu().double() - zero_points.cpu()[..., None] - exact / steps).abs() <= 0.501).all()


def random_operands(rows, width, outputs, generator):
    codes, zero_points = (torch.randint(256, shape, generator=generator).byte() for shape in ((rows, width), (rows,)))
    weight = torch.randint(-128, 128, (outputs, width), generator=generator).char()
    scales, weight_scales = (torch.rand(count, generator=generator) / 100 + 0.001 for count in (rows, outputs))
    return codes, scales, zero_points, weight, weight_scales


def product(codes, scales, zero_points, weight, weight_scales, bias):
    sums = (codes.double() - zero_points[..., None]) @ weight.double().T
    return sums * scales[..., None] * weight_scales + (0 if bias is None else bias.double())
