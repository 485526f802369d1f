import pytest

import vitops
from vitops.kernels import dispatch


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    pytest.importorskip("transformers")
    from vitops.integrations.transformers.interface import call, naming

    vitops.register_attention()
    monkeypatch.setattr(naming._notices, "given", {})
    # So that tiny models reach our ops.
    monkeypatch.setattr(call, "_is_forced", lambda: True)


@pytest.fixture
def our_calls(monkeypatch):
    calls, attention = [], dispatch.attention
    monkeypatch.setattr(dispatch, "attention", lambda call: calls.append(call) or attention(call))
    return calls
