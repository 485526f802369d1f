"""Checks of `split(group=...)` that test_ranks.py runs in three processes. Each prints its name once it passes."""

import copy
import sys
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import vitops
from tests.support.towers import assert_near, loss_of, make_inputs, make_tower, run, stock_and_copy
from vitops.integrations.transformers.layouts.grid import Grid
from vitops.integrations.transformers.split.splitter import Splitter

STORE, *CHECKS = sys.argv[1:]
RANKS = 3
MIXED, CLIP, ONE_IMAGE = [(1, 3, 2), (4, 2, 3), (1, 6, 6), (1, 2, 2), (1, 1, 2)], [(7, 2, 3)], [(1, 3, 4)]


def shared(name="qwen2_5_vl", **options):
    stock, tower = stock_and_copy(name)
    return stock, vitops.split(tower, group=dist.group.WORLD, **options)


def is_installed(name):
    try:
        make_tower(name)
    except pytest.skip.Exception:  # An older transformers lacks some families.
        return False
    return True


def every_rank_gets_every_output():
    for name in filter(is_installed, ("qwen3_vl", "idefics3", "minimax_m3_vl", "hunyuan_vl", "video_llama_3")):
        for options in ({}, {"max_patches": 30}):
            stock, tower = shared(name, **options)
            for grid in (MIXED, CLIP, ONE_IMAGE):
                with torch.inference_mode():
                    assert_near(
                        *(run(each, make_inputs(stock, grid), output_hidden_states=True) for each in (tower, stock))
                    )
    stock, tower = shared()
    assert len(run(tower, make_inputs(tower, [])).pooler_output) == 0
    with torch.autocast("cpu"):
        assert_near(run(tower, make_inputs(stock, MIXED)), run(stock, make_inputs(stock, MIXED)), 0.05)


def the_work_is_shared_and_gathered_once():
    tower, patches, outputs = copy.deepcopy(shared()[1]), [], Splitter._outputs

    def logged(self, call, parts, piece):
        patches.append(parts.patches_in(piece))
        return outputs(self, call, parts, piece)

    with (
        mock.patch.object(Splitter, "_outputs", logged),
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
    ):
        run(tower, make_inputs(tower, [(9, 2, 3)]), output_hidden_states=True)
    assert (patches, gather.call_count) == ([72], 1)
    assert "split: across 3 ranks" in vitops.describe(tower)
    with mock.patch.object(Grid, "forward", autospec=True, side_effect=Grid.forward) as forward:
        run(tower, make_inputs(tower, ONE_IMAGE))
    assert [len(each.args[1].pixels) for each in forward.call_args_list] == [16 if RANK else 48]


def assert_trains(stock, tower, model, grids_by_rank):
    for grids in grids_by_rank:
        stock.zero_grad(), tower.zero_grad()
        (sum(loss_of(run(stock, make_inputs(stock, grid))) for grid in grids if grid) / RANKS).backward()
        loss_of(run(model, make_inputs(stock, grids[RANK]))).backward()
        grads = [getattr(each.grad, "full_tensor", each.grad.clone)() for each in tower.parameters()]
        assert_near(torch.cat([x.flatten() for x in grads]), torch.cat([x.grad.flatten() for x in stock.parameters()]))


def sharded(tower, **options):
    for module in (*tower.blocks, tower):
        fully_shard(module, mesh=MESH, **options)
    return tower


ONE_INPUT = [[grid] * RANKS for grid in (MIXED, ONE_IMAGE, CLIP)]


def ddp():
    stock, tower = shared(max_patches=50)
    assert_trains(stock, tower, DistributedDataParallel(tower), ONE_INPUT)


def fsdp2():
    for options in ({}, {"max_patches": 30}):
        stock, tower = shared(**options)
        assert_trains(stock, tower, sharded(tower), ONE_INPUT)


def fsdp2_with_an_input_for_each_rank():
    for reshard in (True, False):
        stock, tower = stock_and_copy()
        vitops.split(sharded(tower, reshard_after_forward=reshard), max_patches=50)
        for _ in range(2):
            with torch.no_grad():
                inputs = make_inputs(stock, (MIXED, CLIP, ONE_IMAGE)[RANK])
                assert_near(run(tower, inputs), run(stock, inputs))
        assert_trains(stock, tower, tower, [(MIXED, CLIP, ONE_IMAGE), (ONE_IMAGE, [], CLIP)])


def different_inputs_raise_on_every_rank():
    stock, tower = shared()
    with pytest.raises(
        ValueError, match=r"grid_thw is \[\[7, 4, 6\]\] on rank 0 of the group, and \[\[7, 6, 4\]\] on rank 2"
    ):
        run(tower, make_inputs(stock, [(7, 3, 2)] if RANK == 2 else CLIP))
    with pytest.raises(ValueError, match="output_hidden_states is None on rank 0"):
        run(tower, make_inputs(stock, CLIP), **{"output_hidden_states": True} if RANK else {})
    pixels, grid = make_inputs(stock, CLIP)
    with pytest.raises(ValueError, match="a sample of the pixels is"):
        tower(pixels.flip(0) if RANK == 1 else pixels, grid)
    run(tower, (pixels, grid), num_items_in_batch=torch.tensor(RANK))
    with pytest.raises(ValueError, match="whether weights train"), torch.set_grad_enabled(RANK == 1):
        run(tower, make_inputs(stock, CLIP))
    assert_near(run(tower, make_inputs(stock, CLIP)), run(stock, make_inputs(stock, CLIP)))


def a_failure_on_one_rank_reaches_the_others():
    stock, tower = shared()
    grid = torch.tensor([[1, 8, 8], [1, 6, 6], [1, 3, 4]])
    with pytest.raises(ValueError if RANK == 2 else RuntimeError, match="merge"):
        tower(torch.zeros(112, make_inputs(stock)[0].shape[1]), grid)


def by_torch(tower, mesh):
    styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    parallelize_module(tower.blocks[0].mlp, mesh, styles)


def with_no_hook(tower, mesh):
    """As transformers does it. This weight is placed just as FSDP2 would place it."""
    layer = tower.blocks[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Shard(0)]))


def in_plain_shards(tower, mesh):
    layer = tower.blocks[0].mlp.down_proj
    layer.weight = torch.nn.Parameter(layer.weight.detach().chunk(RANKS, 1)[RANK].clone())


def under_fsdp2(parallel, units):
    def both(tower, _):
        mesh = init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("data", "heads"))
        parallel(tower, mesh["heads"])
        for each in units(tower):
            fully_shard(each, mesh=mesh["data"])

    return both


def tensor_parallelism_is_refused():
    with_fsdp2 = under_fsdp2(with_no_hook, lambda x: [x]), under_fsdp2(by_torch, lambda x: [*x.blocks, x])
    for parallel in (by_torch, with_no_hook, in_plain_shards, *with_fsdp2):
        (stock, before), after = stock_and_copy(), shared()[1]
        parallel(before, MESH), parallel(after, MESH)
        with pytest.raises(ValueError, match="sharded by head"):
            vitops.split(before, group=dist.group.WORLD)
        with pytest.raises(ValueError, match="sharded by head"):
            run(after, make_inputs(stock))


def fsdp2_is_no_tensor_parallelism():
    """It is applied before `split`: to a model around the tower, and to the blocks with replicas of their shards."""
    stock, tower = stock_and_copy()
    model = torch.nn.Sequential(tower)
    model.forward = lambda *args, **kwargs: tower(*args, **kwargs)
    with_replicas = init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("replicas", "shards"))
    fully_shard(tower.blocks[0], mesh=with_replicas, reshard_after_forward=False)
    fully_shard(model, mesh=MESH)
    vitops.split(tower, group=dist.group.WORLD)
    for grid in (MIXED, CLIP):
        with torch.no_grad():
            assert_near(model(*make_inputs(stock, grid)).pooler_output, stock(*make_inputs(stock, grid)).pooler_output)


def main(rank):
    global RANK, MESH
    warnings.filterwarnings("error", "vitops")
    dist.init_process_group("gloo", f"file://{STORE}", timedelta(seconds=120), world_size=RANKS, rank=rank)
    RANK, MESH = rank, init_device_mesh("cpu", (RANKS,))
    for name in CHECKS:
        globals()[name]()
        print(f"{rank} {name}\n", end="", flush=True)  # in one write, since the ranks share the stream
    dist.destroy_process_group()


vitops.split(stock_and_copy()[0], max_patches=8)  # This imports its modules before the fork.
torch.multiprocessing.start_processes(main, nprocs=RANKS, start_method="fork")
