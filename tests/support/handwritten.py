"""Packed towers as people write them by hand, with no row in our table."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import nn

import vitops
from tests.support.packs import DEVICE
from vitops.integrations.transformers import miniature

WIDTH, HEADS = 32, 2
PACKS = [[24, 45], [196], [6, 1, 100, 30], [32], [9] * 7, [2, 30]]


class Block(nn.Module):
    """A subclass says how q, k and v, each `[H, T, D]`, attend within the segments."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.proj = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())

    @staticmethod
    def arguments(lengths):
        return (torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE),), {}

    def forward(self, x, *cuts, **keywords):
        q, k, v = self.qkv(self.norm(x)).view(-1, 3, HEADS, WIDTH // HEADS).permute(1, 2, 0, 3)
        x = x + self.proj(self.attend(q, k, v, *cuts, **keywords).transpose(0, 1).reshape(x.shape))
        return x + self.mlp(x)


class Slices(Block):
    def attend(self, q, k, v, cu_seqlens):
        spans = [slice(cu_seqlens[i], cu_seqlens[i + 1]) for i in range(len(cu_seqlens) - 1)]
        return torch.cat([F.scaled_dot_product_attention(q[:, at], k[:, at], v[:, at]) for at in spans], dim=1)


class SlicesTogether(Block):
    def attend(self, q, k, v, cu_seqlens):
        qkv, spans = torch.stack([q, k, v]), pairwise(cu_seqlens.tolist())
        return torch.cat([F.scaled_dot_product_attention(*qkv[:, :, start:end]) for start, end in spans], dim=1)


class Splits(Block):
    def attend(self, q, k, v, cu_seqlens):
        pieces = [x[None].split(cu_seqlens.diff().tolist(), dim=2) for x in (q, k, v)]
        return torch.cat([F.scaled_dot_product_attention(*each, scale=0.3) for each in zip(*pieces, strict=True)], 2)[0]


class TakesLengths(Block):
    @staticmethod
    def arguments(lengths):
        return (), {"lengths": list(lengths), "longest": max(lengths)}

    def attend(self, q, k, v, lengths, longest):
        pieces = zip(*(x.split(lengths, dim=1) for x in (q, k, v)), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*each, is_causal=True) for each in pieces], dim=1)


class FillsBools(Block):
    def attend(self, q, k, v, cu_seqlens):
        mask = q.new_zeros(1, q.shape[-2], q.shape[-2], dtype=torch.bool)
        for i in range(1, len(cu_seqlens)):
            mask[..., cu_seqlens[i - 1] : cu_seqlens[i], cu_seqlens[i - 1] : cu_seqlens[i]] = True
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.0)


class FillsFloats(Block):
    def attend(self, q, k, v, cu_seqlens):
        mask = q.new_full((1, 1, q.shape[1], q.shape[1]), torch.finfo(q.dtype).min)
        for start, end in pairwise(cu_seqlens.tolist()):
            mask[..., start:end, start:end] = 0
        return F.scaled_dot_product_attention(q[None], k[None], v[None], attn_mask=mask)[0]


class IsGivenAMask(Block):
    @staticmethod
    def arguments(lengths):
        return (torch.block_diag(*(torch.ones(n, n, dtype=torch.bool, device=DEVICE) for n in lengths))[None],), {}

    def attend(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)


class CallsFlash(Block):
    def attend(self, q, k, v, cu_seqlens):
        longest, operands = cu_seqlens.diff().max().item(), [x.transpose(0, 1) for x in (q, k, v)]
        return vitops.compat.flash_attn_varlen_func(*operands, cu_seqlens, cu_seqlens, longest, longest).transpose(0, 1)


class CallsOurOp(Block):
    @staticmethod
    def arguments(lengths):
        return (*Block.arguments(lengths)[0], max(lengths)), {}

    def attend(self, q, k, v, cu_seqlens, longest):
        operands = [x.transpose(0, 1) for x in (q, k, v)]
        return vitops.varlen_attention(*operands, cu_seqlens, max_seqlen=longest).transpose(0, 1)


class Centres(Slices):
    """It also takes the mean of each image, behind a gate that starts at zero."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x, cu_seqlens):
        means = torch.cat([each.mean(0).expand_as(each) for each in x.split(cu_seqlens.diff().tolist())])
        return super().forward(x - self.gate * means, cu_seqlens)


LOOPING = [Slices, SlicesTogether, Splits, TakesLengths, FillsBools, FillsFloats]
STYLES = [*LOOPING, IsGivenAMask, CallsFlash, CallsOurOp]


class Tower(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.blocks = nn.ModuleList(kind() for _ in range(3))

    def forward(self, x, lengths):
        args, kwargs = self.blocks[0].arguments(lengths)
        for block in self.blocks:
            x = block(x, *args, **kwargs)
        return x


def make_tower(kind):
    miniature.randomise(tower := Tower(kind).eval())
    return tower.to(DEVICE)


def inputs_for(lengths):
    x = torch.randn(sum(lengths), WIDTH, generator=torch.Generator().manual_seed(0))
    return {"x": x.to(DEVICE).requires_grad_(torch.is_grad_enabled()), "lengths": lengths}
