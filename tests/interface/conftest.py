import pytest

import vitops


@pytest.fixture(autouse=True)
def registered(monkeypatch, small_calls_reach_our_op):
    pytest.importorskip("transformers")
    from vitops.integrations.transformers.interface import naming

    vitops.register_attention()
    monkeypatch.setattr(naming.notices, "given", {})
