import pytest
import torch

from tests.support.packs import DEVICE
from vitops.testing import CASES

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
RUNS = [
    pytest.param(case, dtype, id=f"{case.name}-{dtype}", marks=[pytest.mark.slow] * (case.large and dtype != DTYPES[0]))
    for case in CASES
    for dtype in DTYPES
]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(("case", "dtype"), RUNS)
@pytest.mark.parametrize("backend", ["reference", "sdpa"])
def test_pytorch_backends(backend, case, dtype, backward, shared_oracle):
    case.check(backend, dtype, DEVICE, backward=backward)
