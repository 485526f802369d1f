import pkgutil
import re
from contextlib import suppress
from importlib import import_module

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import vitops
from tests.support.docs import ROOT
from tests.support.packs import DEVICE
from vitops.ops.sharding import schemas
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


def assert_every_op_is_made_by_define():
    """An op of the ONNX exporter's has no kernel, so no graph that runs can hold it."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if "vitops" in name]
    helpers = [name for name in names if name.startswith("_vitops::")]
    keys = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    assert not [name for name in helpers for key in keys if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)]
    assert set(names) - set(helpers) == {f"vitops::{name}" for name in schemas}


def test_every_op_is_made_by_define():
    for module in pkgutil.walk_packages(vitops.__path__, "vitops."):
        with suppress(ImportError):  # It needs an optional package.
            module.name.endswith("__main__") or import_module(module.name)
    assert_every_op_is_made_by_define()
    registers = re.compile(r"torch\.library\.(Library|custom_op|triton_op|define)\b|from torch\S* import .*[lL]ibrary")
    files = {str(path.relative_to(ROOT)) for path in ROOT.glob("vitops/**/*.py") if registers.search(path.read_text())}
    assert files == {"vitops/ops/library.py", "vitops/ops/autograd.py", "vitops/integrations/onnx/lowering.py"}


@pytest.mark.parametrize("namespace", ["vitops", "_vitops"])
def test_an_op_that_is_made_another_way_fails(namespace):
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.define("stowaway(Tensor x) -> Tensor")
        library.impl("stowaway", torch.clone, "CPU")
        with pytest.raises(AssertionError, match="stowaway"):
            assert_every_op_is_made_by_define()


@pytest.mark.parametrize("name", op_names())
def test_documented(name):
    assert re.search(rf"(^|`){name.removesuffix('_backward')}[(`]", (ROOT / "docs/ops.md").read_text(), re.MULTILINE)


@pytest.mark.parametrize("name", op_names())
def test_autocast_cannot_part_a_kernel_from_its_fake(name):
    op = getattr(torch.ops.vitops, name)
    for arguments in samples(name, torch.float32, DEVICE):
        with torch.autocast(DEVICE), torch.no_grad():
            real = op(*arguments)
            with FakeTensorMode() as mode:
                fake = op(*tree_map_only(torch.Tensor, mode.from_tensor, arguments))
        assert [x.dtype for x in tree_leaves(real)] == [x.dtype for x in tree_leaves(fake)]


@pytest.mark.parametrize("name", op_names())
@pytest.mark.parametrize("key", ["CPU", "CUDA", "CompositeExplicitAutograd", "Meta", "Autograd", "AutocastCUDA"])
def test_registered_for(name, key):
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"vitops::{name}", key)


@pytest.mark.parametrize("name", op_names())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("trains", [False, True])
def test_an_output_may_be_written_to(name, dtype, trains):
    for arguments in samples(name, dtype, DEVICE):
        with torch.set_grad_enabled(trains):
            outputs = tree_leaves(getattr(torch.ops.vitops, name)(*arguments))
        for out in (x for x in outputs if x.is_floating_point()):
            assert out.mul_(out.new_ones((), requires_grad=True)).requires_grad


@pytest.mark.parametrize("name", op_names())
def test_meta_device(name):
    def described(outputs):
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return [(x.shape, x.dtype, x.is_contiguous()) for x in outputs]

    op = getattr(torch.ops.vitops, name)
    for arguments in samples(name, torch.bfloat16):
        on_meta = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in arguments]
        assert described(op(*on_meta)) == described(op(*arguments))
