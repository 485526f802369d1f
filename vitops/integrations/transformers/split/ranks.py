"""What the ranks of a group say to each other."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vitops.integrations.transformers.split.joining import Stretch


def told(value: Any, group: Any) -> list[Any]:
    """Each rank's `value`."""
    values = [None] * dist.get_world_size(group)
    # gloo's own threads are not in inference mode, and so could not fill tensors that were made in it.
    with torch.inference_mode(False):
        dist.all_gather_object(values, value, group)
    return values


def require_one_input(account: dict[str, str], group: Any) -> None:
    first, *others = told(account, group)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"every rank of a split tower must be given the same input, but {name} is {first.get(name)}"
                    f" on rank 0 of the group, and {other.get(name)} on rank {rank}"
                )


def tell_of_failure(cause: str, group: Any) -> None:
    """The other ranks are waiting in `gathered`, and raise there."""
    told(cause, group)


def gathered(own: Sequence[Stretch], idle: Sequence[Tensor], group: Any) -> list[Stretch]:
    """The stretches of every rank, by one gather. `idle` are outputs that only have to be in the backward pass."""
    accounts = told([(each.first, [(x.shape, x.dtype) for x in each.tensors]) for each in own], group)
    for rank, cause in enumerate(accounts):
        if isinstance(cause, str):
            raise RuntimeError(f"rank {rank} of the group failed on its share of the input ({cause})")
    kinds = [[kind for _, tensors in account for kind in tensors] for account in accounts]
    sizes = [[math.prod(shape) for shape, _ in each] for each in kinds]
    dtype, room = reduce(torch.promote_types, {dtype for each in kinds for _, dtype in each}), max(map(sum, sizes))
    sent = [x.flatten() for each in own for x in each.tensors] + [x.flatten()[:0] for x in idle]
    padding = sent[0].new_zeros(room - sum(map(len, sent)), dtype=dtype)
    everything = _Gather.apply(torch.cat([*(x.to(dtype) for x in sent), padding]), group)
    # It is cut up once, since the backward pass of each slice would fill a gradient of the whole.
    cuts = iter(everything.split([size for each in sizes for size in (*each, room - sum(each))]))
    stretches = []
    for account in accounts:
        stretches += [
            Stretch(first, [next(cuts).view(shape).to(kind) for shape, kind in each]) for first, each in account
        ]
        next(cuts)
    return stretches


class _Gather(torch.autograd.Function):
    """Its backward pass sums over the ranks, so that the mean of their gradients is the unsplit tower's."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group, ctx.ranks = group, dist.get_world_size(group)
        with torch.inference_mode(False):
            everything = own.new_empty(ctx.ranks * len(own))
            dist.all_gather(list(everything.chunk(ctx.ranks)), own.detach(), group)
        return everything

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        own = grad.new_empty(len(grad) // ctx.ranks)
        dist.reduce_scatter(own, list(grad.contiguous().chunk(ctx.ranks)), group=ctx.group)
        return own, None
