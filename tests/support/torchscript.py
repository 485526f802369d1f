"""torch 2.16 has no `torch.jit.trace` or `torch.jit.script`."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
