import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import vitops
from tests.support.fresh import output_of


def count(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        result = function(*args, **kwargs)
    return counter.get_total_flops(), result


@pytest.mark.parametrize("fused", [False, True])
def test_forward_and_backward(fused):
    q, table, offsets = torch.ones(8, 2, 16, requires_grad=True), torch.ones(8, 8), torch.tensor([0, 5, 8])
    attend, tables = (vitops.rotary_attention, (table, table)) if fused else (vitops.varlen_attention, ())
    flops, out = count(attend, q, q, q, *tables, offsets)
    assert flops == 4352
    assert count(out.sum().backward)[0] == 10880


def test_own_keys_grouped_heads_and_a_tail_count_as_in_pytorch():
    q, k, v = torch.ones(9, 4, 16, requires_grad=True), torch.ones(11, 2, 16), torch.ones(11, 2, 24)
    flops, out = count(vitops.varlen_attention, q, k, v, torch.tensor([0, 5, 8]), torch.tensor([0, 3, 10]))
    shapes = [((1, 4, rows, 16), (1, 4, keys, 16), (1, 4, keys, 24)) for rows, keys in ((5, 3), (3, 7))]
    assert flops == sum(sdpa_flop_count(*each) for each in shapes)
    assert count(out.sum().backward)[0] == sum(sdpa_backward_flop_count((*each[0][:3], 24), *each) for each in shapes)


@pytest.mark.parametrize("without_values", [FakeTensorMode(), torch.device("meta")])
def test_offsets_with_no_values_count_as_one_segment(without_values):
    with without_values:
        q = torch.ones(8, 2, 16)
        assert count(vitops.varlen_attention, q, q, q, torch.zeros(3, dtype=torch.int32))[0] == 8 * 8 * 2 * 64


@pytest.mark.parametrize("imports", ["vitops, torch.utils.flop_counter", "torch.utils.flop_counter, vitops"])
def test_either_order_of_imports(imports):
    script = f"""
import {imports}
q = torch.ones(8, 2, 16)
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    vitops.varlen_attention(q, q, q, torch.tensor([0, 5, 8]))
assert counter.get_total_flops() == 4352
"""
    output_of(script)
