"""Nothing that one pass of a tower works out is trusted in another."""

import gc
import sys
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


@torch.no_grad()
def test_a_write_into_the_positions_and_offsets_of_a_pass_ends_with_it():
    stock, tower = stock_and_copy()
    given = []

    def keep(frame, event, value):  # The tower would notice a hook or a wrapper, and hand over nothing.
        if event == "return" and frame.f_code.co_name in ("get_vision_position_ids", "get_vision_window_index"):
            given.append(value)

    vitops.patch(tower)
    sys.setprofile(keep)
    run(tower, make_inputs(stock))
    sys.setprofile(None)
    for x in torch.utils._pytree.tree_leaves(given):
        x.zero_()
    assert len(given) == 2
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))
