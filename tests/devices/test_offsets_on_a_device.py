"""Bad offsets or tables on a device fail an assertion there, with no wait. A simulated device stands in for a GPU."""

import pytest
import torch

from tests.support.fresh import output_of

SCRIPT = """
import pytest, torch, vitops
from tests.support.simulated_device import DEVICE, log
from vitops.kernels import dispatch

def careless(call):
    return call.q * 0, call.q.new_zeros(call.q.shape[1::-1])

vitops.register_backend("careless", attention=careless, features=["grid_bias"])
q, table = torch.ones(8, 1, 8).to(DEVICE), torch.ones(8, 1, 2).to(DEVICE)
offsets = lambda *values: torch.tensor(values).to(DEVICE)
vitops.varlen_attention(q, q, q, offsets(0, 3, 3, 7), offsets(0, 0, 8, 8))
for bad in [(1, 3, 8), (0, 5, 4), (0, 3, 9), (0, 2**40, -(2**63))]:
    with pytest.raises(RuntimeError, match="cu_seqlens must start at 0"):
        vitops.varlen_attention(q, q, q, offsets(*bad))
    with pytest.raises(RuntimeError, match="cu_seqlens_k must start at 0"):
        vitops.varlen_attention(q, q, q, offsets(0, 3, 8), offsets(*bad))
with pytest.raises(RuntimeError, match="more tokens than row_bias"):
    vitops.grid_bias_attention(q, q, q, table, table, offsets(0, 3, 8))
with pytest.raises(RuntimeError, match="the cache's length"):
    vitops.cached_attention(q[None, :1], q[None], q[None], offsets(9))
angles = torch.outer(torch.arange(8.0), torch.tensor([1, 0.1])).to(DEVICE)
vitops.rotary(q, angles.cos(), angles.sin())
with pytest.raises(RuntimeError, match="full-width"):
    vitops.rotary(q, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))
assert not log, "something waited for the device"

with vitops.use_backend("reference"), pytest.raises(ValueError, match="must never fall"):
    vitops.varlen_attention(q, q, q, offsets(0, 5, 4))
with pytest.raises(RuntimeError, match="cu_seqlens must start at 0"):
    vitops.varlen_attention(q, q, q, torch.ops.vitops.grid_cu_seqlens(offsets([2, 2, 2]), 8, 1).add_(3))
dispatch.assert_offsets = None  # Our own offsets need no check.
vitops.cached_attention(q[None, :1], q[None], q[None], offsets(5))
print("done")
"""


@pytest.mark.skipif(torch.__version__ < "2.11", reason="a PrivateUse1 device in Python needs torch 2.11")
def test_on_a_simulated_device():
    assert "done" in output_of(SCRIPT, CUDA_VISIBLE_DEVICES="")
