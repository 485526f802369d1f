"""accelerate's hooks only move tensors, so a tower still vouches for its offsets."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

import vitops
from tests.support.packs import DEVICE
from tests.support.towers import assert_near, attention_of, blocks_of, make_inputs, run, stock_and_copy
from vitops.integrations.transformers import marks
from vitops.kernels import reference
from vitops.kernels.known_offsets import known

hooks = pytest.importorskip("accelerate.hooks")


@pytest.fixture
def reads(monkeypatch):
    """It has an entry for each read of offsets by a block."""
    log, known_offsets = [], marks.known_offsets
    monkeypatch.setattr(marks, "known_offsets", lambda *args: log.append(args) or known_offsets(*args))
    return log


def dispatched(tower, offload=False):
    """With the hooks that `dispatch_model` gives it."""
    if offload:
        hooks.attach_align_device_hook(tower, execution_device=torch.device(DEVICE), offload=True)
    hooks.attach_execution_device_hook(tower, torch.device(DEVICE))
    return tower


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("hooks_first", [False, True])
def test_no_block_reads_the_offsets(reads, hooks_first, offload):
    stock, tower = stock_and_copy()
    vitops.patch(dispatched(tower, offload=offload)) if hooks_first else dispatched(
        vitops.patch(tower), offload=offload
    )
    reads.clear()
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))
    assert not reads


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3", "siglip2"])
@pytest.mark.parametrize("compiled", [False, True])
def test_offsets_that_move_to_another_gpu_stay_known(own_registry, monkeypatch, name, compiled):
    if compiled:
        pytest.importorskip("accelerate", "1.16")  # Older hooks forbid compiling.
    calls, send = [], hooks.send_to_device
    vitops.register_backend("logging", attention=lambda call: calls.append(call) or reference.attention(call))
    stock, tower = stock_and_copy(name)
    vitops.compile(dispatched(tower), backend="aot_eager") if compiled else vitops.patch(dispatched(tower))
    hook = blocks_of(tower)[1]._hf_hook

    def send_to_device(value, device, **options):
        moved = send(value, device, **options)
        return tree_map_only(torch.Tensor, torch.clone, moved) if device is hook.execution_device else moved

    hook.execution_device = torch.device(DEVICE)
    monkeypatch.setattr(hooks, "send_to_device", send_to_device)
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))
    assert len(calls) == 2
    for call in calls:
        assert all(known(each).values == each.tolist() for each in (call.cu_seqlens, call.cu_seqlens_k))


class Halving(hooks.AlignDevicesHook):
    def pre_forward(self, module, *args, **kwargs):
        return args, one_more_segment(kwargs)


def one_more_segment(kwargs):
    assert kwargs["max_seqlen"] is None
    offsets = kwargs["cu_seqlens"]
    return kwargs | {"cu_seqlens": torch.cat([offsets[:1], offsets[1:2] // 2, offsets[1:]])}


def wrap(module):
    module.forward = partial(
        lambda forward, *args, **kwargs: forward(*args, **one_more_segment(kwargs)), module.forward
    )


OBSERVERS = {
    "a subclass": lambda module: hooks.add_hook_to_module(module, Halving()),
    "a chain": lambda module: hooks.add_hook_to_module(module, Halving(), append=True),
    "a wrapper above the hook": wrap,
}


@pytest.mark.parametrize("observe", OBSERVERS.values(), ids=OBSERVERS)
def test_a_users_own_code_still_gets_stocks_arguments(observe):
    stock, tower = stock_and_copy()
    for each in (dispatched(stock), vitops.patch(dispatched(tower))):
        observe(attention_of(blocks_of(each)[0]))
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))
