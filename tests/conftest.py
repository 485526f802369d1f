import pytest

from vitops.kernels import registry


@pytest.fixture
def own_registry(monkeypatch):
    """Backends that the test registers are gone when it ends."""
    registry.backends()  # loads the plugins, which must outlast the test
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    monkeypatch.setattr(registry, "_unavailable", {})
