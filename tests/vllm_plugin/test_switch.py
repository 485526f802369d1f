"""The entry point, with no vLLM."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from vitops.integrations.vllm import load


@pytest.mark.parametrize(("setting", "calls"), [(None, 0), ("", 0), ("0", 0), ("1", 1)])
def test_registers_only_when_on(monkeypatch, setting, calls):
    layers = SimpleNamespace(register=Mock())
    monkeypatch.setitem(sys.modules, "vitops.integrations.vllm.layers", layers)
    monkeypatch.setitem(sys.modules, "vitops.integrations.vllm.quantization", Mock())
    monkeypatch.delenv("VITOPS_VLLM", raising=False)
    if setting is not None:
        monkeypatch.setenv("VITOPS_VLLM", setting)
    load()
    assert layers.register.call_count == calls


def test_any_other_setting_is_refused(monkeypatch):
    monkeypatch.setenv("VITOPS_VLLM", "true")
    with pytest.raises(ValueError, match="VITOPS_VLLM must be 0 or 1, got 'true'"):
        load()
