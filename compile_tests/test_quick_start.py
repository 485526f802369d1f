"""What shortens a first call must leave the process as it was."""

import copy
import gc
import platform
import threading
from types import SimpleNamespace

import pytest
import torch
from jinja2 import TemplateSyntaxError
from torch import nn
from torch._inductor.codegen.common import KernelTemplate

import vitops
from vitops._internals import torch as internals
from vitops._internals.private import Private
from vitops.integrations.inductor import quick_start

HEADERS, PROBES = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "TORCHINDUCTOR_VEC_ISA_OK"


@pytest.fixture
def fresh(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.delenv(HEADERS)
    monkeypatch.delenv(PROBES)


@pytest.mark.parametrize(
    ("widths", "mode", "has_header"),
    [((8, 8, 16), None, False), ((8, 16, 24), None, True), ((8,), "max-autotune", True)],
)
@torch.no_grad()
def test_the_header_depends_on_the_model_and_not_on_earlier_graphs(fresh, monkeypatch, widths, mode, has_header):
    given = []
    monkeypatch.setattr(internals, "inductor", lambda graph, _, config_patches: given.append(config_patches) or graph)
    for _ in range(3):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, width) for width in widths)).eval()
        vitops.compile(model, mode=mode)[0](torch.zeros(3, 2, 8))
    assert [each.get("cpp_cache_precompile_headers", True) for each in given] == [has_header] * 3


def test_training_and_the_users_variables_come_first(fresh, monkeypatch):
    monkeypatch.setenv(PROBES, "0")
    assert quick_start.inductor_settings(has_few_kinds=True) == {}


@pytest.mark.slow
@torch.no_grad()
def test_a_block_compiles_with_those_settings(fresh, monkeypatch):
    given, inductor = {}, internals.inductor
    monkeypatch.setattr(
        internals, "inductor", lambda *args, **kwargs: given.update(kwargs) or inductor(*args, **kwargs)
    )
    stock, x = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8)).eval(), torch.randn(3, 2, 8)
    torch.testing.assert_close(vitops.compile(copy.deepcopy(stock))(x), stock(x))
    assert given["config_patches"]["cpp_cache_precompile_headers"] is False


@pytest.mark.parametrize("was_enabled", [True, False])
def test_garbage_is_collected_as_before(was_enabled):
    model, seen = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8)), []
    (gc.enable if was_enabled else gc.disable)()
    try:
        vitops.compile(model, backend=lambda graph, _: seen.append(gc.isenabled()) or graph)(torch.zeros(3, 2, 8))
        with pytest.raises(ValueError, match="holds no block"):
            vitops.patch(nn.Identity())
        assert (seen, gc.isenabled()) == ([False], was_enabled)
    finally:
        gc.enable()


def test_templates_are_parsed_at_first_use_and_later_ones_at_once(monkeypatch):
    made = []

    def importing(name=None):
        made.extend(map(KernelTemplate._template_from_string, ["{{ x + 1 }}", "{{ broken"]))

    monkeypatch.setattr(internals, "import_module", importing)
    internals.import_inductor()
    assert copy.copy(made[0]).render(x=1) == "2"
    for parse in (lambda: made[1].render(), importing):
        with pytest.raises(TemplateSyntaxError):
            parse()


def test_triton_is_hashed_beside_the_import_and_may_be_missing(monkeypatch):
    is_imported, threads = threading.Event(), []

    def triton_key():
        if is_imported.wait(10):
            threads.append(threading.current_thread())
        raise RuntimeError("Triton is not installed")

    monkeypatch.setattr(internals, "triton_key", SimpleNamespace(or_else=lambda _: triton_key))
    monkeypatch.setattr(internals, "import_inductor", is_imported.set)
    monkeypatch.setattr(threading, "excepthook", threads.append)
    quick_start.load_inductor.__wrapped__()()
    assert [each.is_alive() for each in threads] == [False]


def test_without_the_private_names_and_with_frozen_objects(monkeypatch):
    for name in ("triton_key", "_parse_template"):
        monkeypatch.setattr(internals, name, Private("torch:gone", "it is slower"))
    assert gc.get_freeze_count()  # conftest.py has frozen some, as a server may.
    with pytest.warns(UserWarning, match="has no torch.gone"):
        quick_start.load_inductor.__wrapped__()()
    assert gc.get_freeze_count()
