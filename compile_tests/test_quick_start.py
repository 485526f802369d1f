"""What shortens a first call must leave the process as it was."""

import copy
import gc
import platform

import pytest
import torch
from torch import nn

import vitops
from vitops._internals import torch as internals
from vitops.integrations.inductor import quick_start

HEADERS, PROBES = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "TORCHINDUCTOR_VEC_ISA_OK"


@pytest.fixture
def fresh(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.delenv(HEADERS)
    monkeypatch.delenv(PROBES)


@torch.no_grad()
def test_a_graphs_settings_do_not_depend_on_the_graphs_before_it(fresh):
    for _ in range(5):
        assert quick_start.inductor_settings() == {"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}


def test_training_and_the_users_variables_come_first(fresh, monkeypatch):
    monkeypatch.setenv(PROBES, "0")
    assert quick_start.inductor_settings() == {}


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
