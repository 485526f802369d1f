import pytest
import torch

from tests.support.packs import DEVICE
from vitops.testing import CASES

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("backend", ["reference", "sdpa"])
def test_pytorch_backends(backend, case, dtype, backward):
    case.check(backend, dtype, DEVICE, backward=backward)
