import pytest

from vitops.kernels.choice import registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """Backends that a test registers go when it ends."""
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    monkeypatch.setattr(registry, "_unavailable", dict(registry._unavailable))
    monkeypatch.setenv("COLUMNS", "200")
