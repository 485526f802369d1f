import pytest
import torch

from tests.support.packs import DEVICE
from vitops.testing import opcheck
from vitops.testing._samples import op_names, samples

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OPS_AND_DTYPES = [
    (name, dtype)
    for name in op_names()
    for dtype in DTYPES[: 1 if name.startswith("grid_") and "bias" not in name else None]
]


@pytest.mark.parametrize(("name", "dtype"), OPS_AND_DTYPES, ids=str)
def test_opcheck(name, dtype):
    for arguments in samples(name, dtype, DEVICE):
        assert set(opcheck(getattr(torch.ops.vitops, name), arguments).values()) == {"SUCCESS"}


def assert_every_op_has_samples():
    for name in op_names():
        assert list(samples(name, torch.float32))


def test_every_op_has_samples():
    assert_every_op_has_samples()


def test_an_op_without_samples_fails():
    with torch.library._scoped_library("vitops", "FRAGMENT") as library:
        library.define("newcomer(Tensor x) -> Tensor")
        with pytest.raises(LookupError, match="vitops::newcomer has no samples"):
            assert_every_op_has_samples()


@pytest.mark.parametrize("name", op_names())
@pytest.mark.parametrize("key", ["CPU", "CUDA", "CompositeExplicitAutograd", "Meta", "Autograd", "AutocastCUDA"])
def test_registered_for(name, key):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"vitops::{name}", key)


@pytest.mark.parametrize("name", op_names())
def test_meta_device(name):
    def described(outputs):
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return [(x.shape, x.dtype, x.is_contiguous()) for x in outputs]

    op = getattr(torch.ops.vitops, name)
    for arguments in samples(name, torch.bfloat16):
        on_meta = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in arguments]
        assert described(op(*on_meta)) == described(op(*arguments))
