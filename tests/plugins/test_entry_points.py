import sys
from importlib.metadata import EntryPoint

import pytest

import vitops
from tests.support.packs import assert_right, pack
from vitops.cli import main
from vitops.kernels import reference
from vitops.kernels.choice import plugins, registry

pytestmark = pytest.mark.usefixtures("own_registry")


def sound():
    vitops.register_backend("sound", attention=reference.attention)


def wrong():
    vitops.register_backend("wrong", attention=lambda call: reference.attention(call)[0] * 1.01, priority=-1)


def half_done():
    vitops.register_backend("half", attention=lambda call: 1 / 0, priority=500)
    raise OSError("no driver")


@pytest.fixture
def install(monkeypatch):
    def install(**values):
        found = [EntryPoint(name, value, "vitops.backends") for name, value in values.items()]
        monkeypatch.setattr(plugins, "entry_points", lambda group: [each for each in found if each.group == group])
        monkeypatch.setattr(registry, "_plugins_started", False)
        monkeypatch.setattr(registry, "_plugins_loaded", False)
        monkeypatch.setitem(sys.modules, "vendor", sys.modules[__name__])

    return install


def test_a_plugin_serves_the_first_call(install):
    install(sound="vendor:sound")
    assert vitops.explain(vitops.varlen_attention, *pack()).backend == "sound"


def test_a_plugin_that_fails_breaks_nothing_else(install):
    install(half="vendor:half_done", missing="no_such_package:register", sdpa="vendor:absent", sound="vendor:sound")
    q, k, v, offsets = pack()
    assert_right(vitops.varlen_attention(q, k, v, offsets), q, k, v)
    explanation = vitops.explain(vitops.varlen_attention, q, k, v, offsets)
    assert explanation.backend == "sound"
    assert explanation.reasons["half"] == "its plugin vendor:half_done failed to load: OSError: no driver"
    assert "ModuleNotFoundError" in explanation.reasons["missing"]
    assert "AttributeError" in explanation.reasons["sdpa (vendor:absent)"]
    with vitops.use_backend("half"), pytest.raises(RuntimeError, match="no driver"):
        vitops.varlen_attention(q, k, v, offsets)


@pytest.mark.parametrize(("name", "status"), [("sound", 0), ("wrong", 1)])
def test_check_tells_the_author(install, name, status):
    install(**{name: f"vendor:{name}"})
    assert main(["check", "--backend", name, "--case", "ragged", "--dtype", "float32", "--jobs", "1"]) == status
