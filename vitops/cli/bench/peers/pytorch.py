"""The peers that come with PyTorch."""

from collections.abc import Sequence
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitops._internals import torch as internals
from vitops.cli.bench.peers.peer import Attend, Peer, batches, runs_of
from vitops.cli.bench.race import UnsuitedError
from vitops.cli.bench.workloads import Pack


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1).unsqueeze(0) for x in tensors]


def _tokens_first(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1)


def _segment_of_each_token(pack: Pack) -> Tensor:
    return torch.repeat_interleave(pack.offsets.diff())


def _loop(pack: Pack) -> Attend:
    """As transformers has it, but with the lengths already on the host."""

    def attend(*qkv: Tensor) -> Tensor:
        segments = zip(*(x.split(pack.lengths, dim=2) for x in _heads_first(*qkv)), strict=True)
        return torch.cat([_tokens_first(F.scaled_dot_product_attention(q, k, v)) for q, k, v in segments])

    return attend


def _masked(pack: Pack) -> Attend:
    segment = _segment_of_each_token(pack)
    visible = segment.unsqueeze(1) == segment
    bias = pack.qkv.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = _heads_first(*qkv)
        return _tokens_first(F.scaled_dot_product_attention(q, k, v, attn_mask=bias))

    return attend


def _flex(pack: Pack) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    segment, tokens = _segment_of_each_token(pack), len(pack.qkv)

    def same_segment(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return segment[query] == segment[key]

    mask = create_block_mask(same_segment, None, None, tokens, tokens, device=segment.device)
    torch.compiler.reset()  # after eight shapes it would stop compiling, and run its slow fallback
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = _heads_first(*qkv)
        out = compiled(q, k, v, block_mask=mask)
        assert isinstance(out, Tensor)
        return _tokens_first(out)

    return attend


def require_half_precision(pack: Pack) -> None:
    if pack.qkv.itemsize != 2:
        raise UnsuitedError("takes half precision only")


def _flash(pack: Pack) -> Attend:
    """The op under `torch.nn.attention.varlen`, which in later releases may pick cuDNN instead."""
    require_half_precision(pack)
    bounds = pack.offsets, pack.offsets, max(pack.lengths), max(pack.lengths)
    kernel = internals.flash_attention.get()
    return lambda q, k, v: kernel(q, k, v, *bounds, 0.0, False, False)[0]


def _cudnn_batches(pack: Pack) -> Attend:
    require_half_precision(pack)
    runs = runs_of(pack.lengths)

    def attend_batch(batch: Sequence[Tensor]) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in batch)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1)

    def attend(*qkv: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            outs = [attend_batch(batch) for batch in batches(runs, *qkv)]
        return torch.cat(outs) if len(outs) > 1 else outs[0]

    return attend


def _cudnn_varlen(pack: Pack) -> Attend:
    require_half_precision(pack)
    varlen, longest = import_module("torch.nn.attention.varlen"), max(pack.lengths)
    picks_cudnn = getattr(varlen, "_can_use_cudnn", None)
    if picks_cudnn is None or not picks_cudnn(*pack.qkv.unbind(1), longest, [-1, -1]):
        raise UnsuitedError("PyTorch's varlen attention does not use cuDNN for this")
    return lambda q, k, v: varlen.varlen_attn(q, k, v, pack.offsets, pack.offsets, longest, longest)


LOOP = Peer({"": _loop}, default_on=("cpu", "cuda"))
# On a CPU, one of these computes every pair of tokens, and the other compiles C++ for each shape.
MASKED = Peer({"": _masked}, default_on=("cuda",))
FLEX = Peer({"": _flex}, default_on=("cuda",))
FLASH = Peer({"": _flash}, default_on=("cuda",))
CUDNN = Peer({"equal lengths batched": _cudnn_batches, "varlen": _cudnn_varlen}, default_on=("cuda",))
