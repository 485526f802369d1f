"""Fixtures for the tests of the one-call layer, which stand in several folders."""

import pytest

from vitops.kernels import dispatch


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
