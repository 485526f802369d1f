from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch

import vitops
from tests.support.interpreter import interpreting
from tests.support.packs import DEVICE
from vitops.kernels import known_offsets
from vitops.kernels.choice import registry
from vitops.testing._case import Case

HALF = (torch.bfloat16, torch.float16)


@pytest.fixture
def own_registry(monkeypatch):
    """Backends that the test registers are gone when it ends."""
    registry.backends()  # loads the plugins, which must outlast the test
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    monkeypatch.setattr(registry, "_unavailable", {})


@pytest.fixture(scope="session")
def oracle_results():
    return {}


@pytest.fixture
def shared_oracle(oracle_results, monkeypatch):
    """What a case is judged against depends on no backend, so the tests that ask for this compute it once."""

    def share(name):
        compute = getattr(Case, name)

        def shared(case, values, *upstream):
            first = next(iter(values.values()))
            if not first.is_cpu:  # what stays on a GPU would count in the tests of memory
                return compute(case, values, *upstream)
            key = name, case, first.dtype, *(each is None for each in upstream)
            if key not in oracle_results:
                oracle_results[key] = compute(case, values, *upstream)
                if len(oracle_results) > 4096:  # a long run draws cases without end
                    del oracle_results[next(iter(oracle_results))]
            return oracle_results[key]

        monkeypatch.setattr(Case, name, shared)

    share("_upstream")
    share("_expected")


@dataclass(frozen=True)
class Subject:
    name: str
    device: str = DEVICE
    dtypes: tuple = (*HALF, torch.float32)
    library: object = None  # which stand-in serves where there is no GPU
    host_offsets: bool = False  # the stand-in takes offsets to be on the host, away from q


SUBJECTS = {
    "reference": Subject("reference", dtypes=(*HALF, torch.float32, torch.float64)),
    "sdpa": Subject("sdpa", dtypes=(*HALF, torch.float32, torch.float64)),
    "sdpa, memory-efficient": Subject("sdpa", library="aten"),
    "cpu": Subject("cpu", "cpu"),
    "triton": Subject("triton"),
    "torch_flash": Subject("torch_flash", dtypes=HALF, library="aten"),
    "torch_flash, host offsets": Subject("torch_flash", dtypes=HALF, library="aten", host_offsets=True),
    "flash_attn 2": Subject("flash_attn", dtypes=HALF, library=2),
    "flash_attn 3": Subject("flash_attn", dtypes=HALF, library=3, host_offsets=True),
    "flash_attn 4": Subject("flash_attn", dtypes=HALF, library=4),
}


@pytest.fixture(params=SUBJECTS)
def each_backend(request, monkeypatch):
    """Forces each backend in turn. With no GPU, Triton is interpreted and the flash kernels are stand-ins."""
    subject = SUBJECTS[request.param]
    if subject.library and DEVICE == "cpu":
        request.getfixturevalue("gpu").install(subject.library)
        monkeypatch.setattr(known_offsets, "is_on_host", lambda offsets, device: subject.host_offsets)
    if subject.name in ("triton", "flash_attn") and (reason := registry.why_unavailable(registry.find(subject.name))):
        pytest.skip(reason)
    with interpreting() if subject.name == "triton" else nullcontext(), vitops.use_backend(subject.name):
        yield subject
