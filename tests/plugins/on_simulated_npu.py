"""Run by test_ascend.py in a process of its own, with the plugin installed and the stand-in importable."""

import copy

import torch
import torch_npu

import vitops
from tests.support.towers import GRIDS, assert_near, gradients, make_inputs, make_tower, run
from vitops.testing import CASES
from vitops.testing._attention_case import AttentionCase


def check_the_tower():
    stock = make_tower().cpu()
    tower = vitops.patch(copy.deepcopy(stock).to("npu"))
    inputs = [x.cpu() for x in make_inputs(stock, GRIDS[5])]
    on_npu = [x.to("npu") for x in inputs]
    assert vitops.explain(run, tower, on_npu).backend == "ascend"
    with torch.no_grad():
        torch_npu.log.clear()
        first = run(tower, on_npu)
        assert torch_npu.log == ["to host", *["rotary", "rotary", "attention"] * len(tower.blocks)], torch_npu.log
        first, second = ({name: x.cpu() for name, x in each.items()} for each in (first, run(tower, on_npu)))
        assert_near(first, dict(run(stock, inputs)))
        assert_near(second, first, tolerance=0)
    assert_near(gradients(tower, on_npu).cpu(), gradients(stock, inputs))


def check_autocast():
    q = torch.randn(6, 2, 8).to("npu")
    with torch.autocast("npu", dtype=torch.bfloat16):
        assert vitops.varlen_attention(q, q, q, torch.tensor([0, 6])).dtype == torch.bfloat16


def check_the_cases():
    taken = 0
    for case in CASES:
        arguments = case.arguments(torch.bfloat16, "npu")
        if vitops.explain(getattr(torch.ops.vitops, case.op), *arguments).backend == "ascend":
            taken += 1
        if not case.large:
            case.check(None, torch.bfloat16, "npu")
    assert taken > len(CASES) / 2
    # The plugin hands its kernel 1,000 segments at a time.
    AttentionCase("three batches", (2,) * 2500, heads=1, head_size=8).check("ascend", torch.bfloat16, "npu")


check_the_tower()
check_autocast()
check_the_cases()
print("passed")
