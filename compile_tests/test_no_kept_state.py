"""Nothing that one pass of a tower works out is trusted in another."""

import gc
import weakref

import pytest
import torch

import vitops
from tests.support.towers import GRIDS, assert_near, loss_of, make_inputs, make_tower, run, stock_and_copy

CHANGES = [vitops.patch, lambda tower: vitops.compile(tower, backend="aot_eager")]


def test_one_graph_for_each_mode(graphs):
    tower = vitops.compile(make_tower(), backend="eager")
    for count, mode in enumerate([torch.no_grad, torch.inference_mode], start=1):
        with mode():
            for grid in GRIDS * 2:
                run(tower, make_inputs(tower, grid))
        assert graphs() == count


@pytest.mark.filterwarnings("ignore:vitops.*(weights may be wanted|were asked for)")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["idefics3", "paddleocr_vl"])
def test_a_checkpoint_recomputes_each_pass_as_it_ran(name, change):
    stock, tower = stock_and_copy(name, attn_implementation="eager")
    gradients = []
    for each in (change(tower), stock):
        each.train().gradient_checkpointing_enable({"use_reentrant": False})
        passes = [run(each, make_inputs(stock), output_attentions=wanted) for wanted in (False, True, False)]
        sum(map(loss_of, passes)).backward()
        gradients.append(torch.cat([x.grad.flatten() for x in each.parameters() if x.grad is not None]))
    assert_near(*gradients, 1e-4)


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_weights_are_freed_when_they_are_replaced(change):
    tower = change(make_tower())
    run(tower, make_inputs(tower))
    weights = [weakref.ref(each) for each in tower.parameters()]
    tower.to("meta")
    gc.collect()
    assert not any(each() is not None and not each().is_meta for each in weights)


class Keeping(torch.overrides.TorchFunctionMode):
    """It keeps each tensor of integers that an op is given. The tower cannot see it, as it would see a hook."""

    def __init__(self):
        self.kept = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.kept += [x for x in args if isinstance(x, torch.Tensor) and not x.is_floating_point()]
        return function(*args, **kwargs or {})


@torch.no_grad()
def test_a_write_into_the_positions_and_offsets_of_a_pass_ends_with_it():
    stock, tower = stock_and_copy()
    vitops.patch(tower)
    with Keeping() as mode:
        run(tower, make_inputs(stock))
    assert mode.kept
    for x in mode.kept:
        x.zero_()
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))
