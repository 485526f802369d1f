"""AMD's zentorch."""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from vitops.cli.bench.peers.peer import Attend, Peer, batches, runs_of
from vitops.cli.bench.workloads import Pack


def _prepare(copy_inputs: bool, pack: Pack) -> Attend:
    runs = runs_of(pack.lengths)

    def attend(*qkv: Tensor) -> Tensor:
        out = qkv[2].new_empty(qkv[2].shape)
        for batch in batches(runs, *qkv, out):
            *inputs, target = (x.transpose(1, 2) for x in batch)
            torch.ops.zentorch.zentorch_sdpa.out(*(x.contiguous() if copy_inputs else x for x in inputs), out=target)
        return out

    return attend


PEER = Peer(
    {"views": partial(_prepare, False), "heads first": partial(_prepare, True)},
    default_on=("cpu",),
    load=partial(import_module, "zentorch"),
    has_backward=False,
)
