"""Attention over a cache, in float64, one row at a time."""

import torch


def random_cache(rows, queries, heads, key_heads, places, size, value_size=None, *, dtype, device="cpu"):
    """q and the two caches, which are views of transformers' layout."""
    generator = torch.Generator().manual_seed(0)
    shapes = (heads, queries, size), (key_heads, places, size), (key_heads, places, value_size or size)
    return [torch.randn(rows, *each, generator=generator).to(device, dtype).transpose(1, 2) for each in shapes]


def exact(q, k, v, lengths=None, starts=None, *, scale=None, window=None, softcap=None, causal=False, slopes=None):
    outs, (left, right) = [], window or (-1, -1)
    for row in range(len(q)):
        seen = slice(0 if starts is None else int(starts[row]), None if lengths is None else int(lengths[row]))
        keys, values = (x[row, seen].cpu().double().repeat_interleave(q.shape[2] // k.shape[2], 1) for x in (k, v))
        scores = torch.einsum("thd,lhd->htl", q[row].cpu().double(), keys) * (
            q.shape[3] ** -0.5 if scale is None else scale
        )
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - q.shape[1], len(keys))[:, None]
        scores -= 0 if slopes is None else slopes[row].cpu().view(-1, 1, 1) * ahead.abs()
        hidden = ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right)) | (causal & (ahead > 0))
        outs.append(
            torch.einsum("htl,lhd->thd", scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num(0), values)
        )
    return torch.stack(outs)


def assert_near(out, right):
    """Within a few roundings of the dtype, for outputs of about 1 and below."""
    step = torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.cpu().double(), right, rtol=step, atol=8 * step if out.itemsize > 2 else step / 8)
