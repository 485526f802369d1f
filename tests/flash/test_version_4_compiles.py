"""The adapter's calls through flash-attn 4 itself, which checks them and compiles its kernels for them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "build" / "flash-4"

SCRIPT = """
import inspect, site, sys
site.addsitedir(sys.argv[1])

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from vitops.kernels import devices
from vitops.kernels.choice import registry
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall

devices.architecture = lambda device: "sm_90"
torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: -1
backend = registry.find("flash_attn")
assert "version 4 is loaded" in backend.describe(), backend.describe()

# As `vitops bench` calls its public function.
keywords = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"])
inspect.signature(sys.modules["flash_attn.cute.interface"].flash_attn_varlen_func).bind("q", "k", "v", **keywords)

for head_size, k_heads, window in ((72, 4, (-1, -1)), (80, 2, (9, -1))):
    with FakeTensorMode():
        packed = torch.empty(600, 4 + 2 * k_heads, head_size, dtype=torch.bfloat16, device="cuda")
        q, k, v = packed.split([4, k_heads, k_heads], dim=1)
        offsets = torch.empty(4, dtype=torch.int64, device="cuda")
        fields = q, k, v, offsets, offsets, None, 0.1, window
        assert backend.declines(AttentionCall(*fields)) is None
        out, lse = backend.attention(AttentionCall(*fields))
        grads = backend.attention_backward(AttentionBackwardCall(*fields, out, lse, out, None))
    assert [x.shape for x in (out, lse, *grads)] == [q.shape, (4, 600), q.shape, k.shape, v.shape]
    assert lse.dtype == torch.float32
"""


@pytest.mark.slow
def test_forward_and_backward_compile_for_sm_90():
    """Its kernels for sm_100 ask the driver for the number of multiprocessors, so they need a GPU to compile."""
    assert (PACKAGES / "installed").exists(), "run `make test-flash-4`"
    target = {"FLASH_ATTENTION_ARCH": "sm_90", "CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_NUM_SMS": "132"}
    command = [sys.executable, "-c", SCRIPT, str(PACKAGES)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | target, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
