"""Fixtures for tests that stand in several folders."""

import pytest
import torch

from tests.flash.pretend_gpu import PretendGpu
from vitops.kernels import dispatch
from vitops.kernels.flash import versions


@pytest.fixture
def small_calls_reach_our_op(monkeypatch):
    """Left alone, a tiny model's calls would all go to SDPA."""
    monkeypatch.setattr("vitops.integrations.attention.choice.is_steered", lambda: True)


@pytest.fixture
def our_calls(monkeypatch):
    """The list gains each call that reaches an attention kernel."""
    calls, attention = [], dispatch.attention
    monkeypatch.setattr(dispatch, "attention", lambda call: calls.append(call) or attention(call))
    return calls


@pytest.fixture
def biased_calls(monkeypatch):
    """The same for calls with a grid's bias, but for those of `patch`'s own proof, which are in float64."""
    calls, attention = [], dispatch.attention

    def noting(call):
        if call.row_bias is not None and call.dtype != torch.float64:
            calls.append(call)
        return attention(call)

    monkeypatch.setattr(dispatch, "attention", noting)
    return calls


@pytest.fixture
def gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the real kernels are tested instead")
    versions.load.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as aten:
        yield PretendGpu(monkeypatch, aten)
    versions.load.cache_clear()
