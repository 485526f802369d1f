"""Checks that test_ranks.py runs in each of two processes. Each prints its name once it has passed.

The ranks are forked once all is imported, so that they do not both spend seconds on that.
"""

import copy
import sys
from datetime import timedelta

import torch
import torch._inductor.compile_fx
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import vitops
from tests.support.docs import samples
from tests.support.towers import GRIDS, assert_near, loss_of, make_inputs, make_tower, run
from vitops.testing._attention_case import AttentionCase
from vitops.testing._grid_bias_case import GridBiasCase
from vitops.testing._rotary_case import RotaryCase

STORE, *CHECKS = sys.argv[1:]


def cases(heads, k_heads):
    sizes = {"heads": heads, "k_heads": k_heads}
    return [
        AttentionCase("keys of their own", (5, 7), (4, 8), causal=True, **sizes),
        AttentionCase("fused", (5, 6), tail=1, pairs=6, **sizes),
        AttentionCase("changed", (5, 6, 2), softcap=2.0, slopes="by segment", **sizes),
        AttentionCase("fused and changed", (5, 6), pairs=6, slopes="by head", **sizes),
        GridBiasCase("grid", (5, 7), grid=(3, 3), **sizes),
        RotaryCase("pair", tokens=6, pairs=6, **sizes),
        RotaryCase("batched", tokens=6, pairs=6, batch=(2,), heads=k_heads),
    ]


def outputs_and_gradients(case, arguments):
    leaves = [x.requires_grad_() for x in arguments[:5] if isinstance(x, torch.Tensor) and x.is_floating_point()]
    outputs = tree_leaves(getattr(torch.ops.vitops, case.op)(*arguments))
    return outputs, torch.autograd.grad(outputs, leaves, [x.detach().clamp(min=-9).cos() for x in outputs])


def spread(arguments, placement):
    """Tensors with heads get `placement(dim of the heads)`; offsets and tables are replicated."""
    return [
        distribute_tensor(x, MESH, [placement(x.dim() - 2) if x.dim() > 2 else Replicate()])
        if isinstance(x, torch.Tensor)
        else x
        for x in arguments
    ]


def compare(case, placement):
    sharded = spread(case.arguments(torch.float64), placement)
    with CommDebugMode() as collectives:
        outputs, gradients = outputs_and_gradients(case, sharded)
    expected = outputs_and_gradients(case, case.arguments(torch.float64))
    torch.testing.assert_close([x.full_tensor() for x in (*outputs, *gradients)], tree_leaves(expected))
    return outputs, gradients, collectives.get_total_counts()


def first_call_in_inference_mode():
    case = cases(4, 2)[0]
    with torch.inference_mode():
        out, _ = torch.ops.vitops.varlen_attention(*spread(case.arguments(torch.float64), Shard))
    assert out.placements == (Shard(1),)


def sharded_heads_need_no_collective():
    for case in cases(4, 2):
        outputs, gradients, collectives = compare(case, Shard)
        assert collectives == 0
        assert outputs[0].placements == gradients[0].placements == (Shard(outputs[0].dim() - 2),)
        assert case.pairs is None or gradients[-1].placements == (Partial(),)


def split_groups_are_redistributed():
    for case in [*cases(6, 3), *cases(4, 1)]:
        assert compare(case, Shard)[2] > 0


def other_placements_are_redistributed():
    for case in cases(4, 2):
        compare(case, lambda heads: Shard(heads - 1))
        compare(case, lambda heads: Shard(heads + 1))


def train(wrap, backend):
    """Sizes differ between the ranks, and in turn each rank holds no image."""
    stock = make_tower().train()
    tower = vitops.compile(copy.deepcopy(stock), backend=backend)
    model = wrap(tower)
    for grids in [(GRIDS[0], GRIDS[5]), (GRIDS[2], []), ([], GRIDS[3])]:
        stock.zero_grad(), tower.zero_grad()
        (sum(loss_of(run(stock, make_inputs(stock, grid))) for grid in grids if grid) / 2).backward()
        loss_of(run(model, make_inputs(stock, grids[RANK]))).backward()
        grads = [getattr(each.grad, "full_tensor", each.grad.clone)() for each in tower.parameters()]
        assert_near(torch.cat([x.flatten() for x in grads]), torch.cat([x.grad.flatten() for x in stock.parameters()]))


def ddp(backend="aot_eager"):
    train(DistributedDataParallel, backend)


def fsdp2(backend="aot_eager"):
    def shard(tower):
        for block in tower.blocks:
            fully_shard(block, mesh=MESH)
        return fully_shard(tower, mesh=MESH)

    train(shard, backend)


def both_under_inductor():
    ddp("inductor")
    fsdp2("inductor")


def the_docs():
    setup, *others = samples("docs/distributed.md")
    exec(setup, variables := {})
    tower = variables["tower"]
    expected = tower(variables["clip"], variables["grid_thw"]).pooler_output
    exec("\n".join(others), variables)
    torch.testing.assert_close(variables["features"], expected, rtol=1e-4, atol=1e-4)
    assert variables["out"].placements == (Shard(1),)
    assert all(each.grad.full_tensor().any() for each in tower.merger.parameters())


def main(rank):
    global RANK, MESH
    dist.init_process_group("gloo", f"file://{STORE}", timedelta(seconds=300), world_size=2, rank=rank)
    RANK, MESH = rank, init_device_mesh("cpu", (2,))
    for name in CHECKS:
        globals()[name]()
        print(f"{rank} {name}\n", end="", flush=True)  # in one write, since the ranks share the stream
    dist.destroy_process_group()


make_tower()  # imports its modules
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
