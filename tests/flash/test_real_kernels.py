"""The flash backends on a GPU."""

import pytest
import torch

from vitops.kernels.choice import registry
from vitops.kernels.choice.registry import BackendDeclinedError
from vitops.testing import CASES
from vitops.testing._attention_case import AttentionCase

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "case", [case for case in CASES if isinstance(case, AttentionCase)], ids=lambda case: case.name
)
@pytest.mark.parametrize("backend", ["torch_flash", "flash_attn"])
def test_conformance(backend, case, dtype, backward):
    if reason := registry.why_unavailable(registry.find(backend)):
        pytest.skip(reason)
    try:
        case.check(backend, dtype, "cuda", backward=backward)
    except BackendDeclinedError as error:
        assert case.name != "ragged", "it declines the plainest case"
        pytest.skip(str(error))
