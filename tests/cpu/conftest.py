"""make/cpu.mk points these tests at other builds of the library, through three variables:

VITOPS_TEST_LIBRARY  the path of the library to load
VITOPS_TEST_SERVER   a command that starts emulation/server.cpp, to use in its place
VITOPS_TEST_ISAS     the instruction sets to test; by default, all that the processor has
"""

import os
from pathlib import Path

import pytest
import torch

import vitops
from tests.cpu.emulation.remote import RemoteLibrary
from vitops.kernels.cpu import library

if "VITOPS_TEST_LIBRARY" in os.environ:
    library.PATH = Path(os.environ["VITOPS_TEST_LIBRARY"]).resolve()


@pytest.fixture(scope="session")
def loaded():
    if "VITOPS_TEST_SERVER" not in os.environ:
        yield library.load()
        return
    with pytest.MonkeyPatch.context() as monkeypatch:
        remote = RemoteLibrary(os.environ["VITOPS_TEST_SERVER"], monkeypatch)
        monkeypatch.setattr(library, "load", lambda: remote)
        with remote.server:
            yield remote


def isas_to_test():
    if "VITOPS_TEST_ISAS" in os.environ:
        return os.environ["VITOPS_TEST_ISAS"].split()
    try:
        return library.ISAS[: library.load().widest_isa + 1]
    except library.UnavailableError:
        return library.ISAS[:1]  # so that each test fails with the reason


def pytest_generate_tests(metafunc):
    """A test that asks for `isa` runs on each instruction set, and one that asks for `dtype` in each dtype too."""
    if "dtype" in metafunc.fixturenames:
        # With BF16, other dtypes run the plain AVX-512 build.
        dtypes = {isa: [torch.bfloat16] if isa == "avx512_bf16" else library.DTYPES for isa in isas_to_test()}
        pairs = [(isa, dtype) for isa in dtypes for dtype in dtypes[isa]]
        metafunc.parametrize(("isa", "dtype"), pairs, indirect=True, ids=str)
    elif "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", isas_to_test(), indirect=True)


@pytest.fixture
def isa(request, loaded, monkeypatch):
    """Forces the `cpu` backend, on one instruction set."""
    monkeypatch.setattr(loaded, "isa", library.ISAS.index(request.param))
    with vitops.use_backend("cpu"):
        yield request.param


@pytest.fixture
def dtype(request, isa):
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
