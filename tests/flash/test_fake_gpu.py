"""Calls on GPU tensors that hold no values, so that any read of one on the host fails."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from vitops.kernels import sdpa
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall
from vitops.kernels.flash import contract, torch_flash

GPU = "cuda" if torch.__version__ >= "2.11" else "meta"  # before, to index even a fake tensor takes a driver


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("reads_past_segments", [False, True])
@pytest.mark.parametrize("separate_keys", [False, True])
@pytest.mark.parametrize("hint", [None, 64])
def test_torch_flash_never_reads_the_device(gpu, monkeypatch, hint, separate_keys, reads_past_segments):
    monkeypatch.setattr(torch.cuda, "_exchange_device", lambda index: -1)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda index: -1)
    kernels = contract.FlashKernels(torch_flash._forward, torch_flash._backward, reads_past_segments)
    with FakeTensorMode():
        q = torch.empty(2000, 4, 70, dtype=torch.bfloat16, device=GPU)
        k, v = (torch.empty(2000, 2, size, dtype=torch.bfloat16, device=GPU) for size in (70, 24))
        offsets = torch.empty(41, dtype=torch.int64, device=GPU)
        fields = q, k, v, offsets, offsets.clone() if separate_keys else offsets, hint, -0.1, (5, 0)
        out, lse = contract.run(kernels, AttentionCall(*fields))
        grads = contract.run(kernels, AttentionBackwardCall(*fields, out, lse, out, None))
    assert [x.shape for x in (out, lse, *grads)] == [(2000, 4, 24), (4, 2000), q.shape, k.shape, v.shape]
    assert all(x.device.type == GPU and x.is_contiguous() for x in (out, lse, *grads))


def test_sdpa_gives_other_devices_contiguous_inputs(monkeypatch):
    """On ROCm, strided ones have given garbage with no error."""
    seen = []

    def spy(q, k, v, mask, **options):
        seen.extend([q, k, v])
        return torch.empty_like(q)

    monkeypatch.setattr(sdpa, "SDPA", spy)
    q, k, v = torch.empty(24, 3, 2, 16, device="meta").unbind(1)
    offsets = torch.tensor([0, 8, 16, 23])
    sdpa.attention(AttentionCall(q, k, v, offsets, offsets, None, 0.25, (-1, -1)))
    assert len(seen) == 6
    assert all(x.is_contiguous() and x.storage_offset() == 0 for x in seen)
