"""PyTorch's memory-efficient attention on the CPU, behind aten's schemas, with the demands of its CUDA source."""

from math import inf, nan

import torch
import torch.nn.functional as F


def register(library, calls):
    """`calls` gets the shape of each q."""

    def scores(q, k, v, bias, scale):
        calls.append(tuple(q.shape))
        assert q.dtype in (torch.float16, torch.bfloat16, torch.float32)
        assert q.shape[1] == k.shape[1] == v.shape[1], "it takes no grouped heads"
        for x in (q, k, v) if bias is None else (q, k, v, bias):
            assert (x.dtype, x.stride(3), x.data_ptr() % 16) == (q.dtype, 1, 0)
            assert all(
                size == 1 or step * x.itemsize % 16 == 0 for size, step in zip(x.shape[:3], x.stride(), strict=False)
            )
        assert q.shape[3] * q.itemsize % 16 == v.shape[3] * v.itemsize % 16 == 0
        assert bias is None or bias.shape == (*q.shape[:3], k.shape[2])
        return q.float() @ k.float().mT * scale + (0 if bias is None else bias)

    def by_row(x, dtype):
        return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)

    def forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale):
        assert (with_lse, dropout, causal) == (True, 0, False)
        found, seed = scores(q, k, v, bias, scale), torch.empty((), dtype=torch.int64)
        lse = F.pad(found.logsumexp(3), (0, -q.shape[2] % 32), value=inf)
        return by_row(found.softmax(3) @ v.float(), q.dtype), lse, seed, seed

    def backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale):
        assert (dropout, causal, list(wanted)) == (0, False, [True, True, True, False])
        count, heads, rows, size = out.shape
        assert lse.stride(2) == 1
        assert heads == 1 or lse.stride(1) % 8 == 0
        assert count == 1 or lse.stride(0) % 8 == 0
        # It works the stride of a row of `out` out for itself, and reads lse in whole blocks.
        out = out.as_strided(out.shape, (out.stride(0), out.stride(1), heads * size, 1))
        spill = 0 if lse.shape[2] == rows + -rows % 32 and bool((lse[:, :, rows:] == inf).all()) else nan
        weights = (scores(q, k, v, bias, scale) - lse[:, :, :rows, None]).exp() + spill
        grad = grad.float()
        grad_scores = weights * (grad @ v.float().mT - (grad * out).sum(3, keepdim=True)) * scale
        grads = grad_scores @ k.float(), grad_scores.mT @ q.float(), weights.mT @ grad
        return *(by_row(x, q.dtype) for x in grads), torch.empty(0)

    library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
