"""The entry point, with no vLLM."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import _vitops_vllm


@pytest.mark.parametrize("environment", [{}, {"VITOPS_VLLM": ""}, {"VITOPS_VLLM": "0"}], ids=str)
def test_off_imports_nothing(environment):
    code = (
        "import os, sys; known = set(sys.modules); import _vitops_vllm as m; m.load(); print(*{*sys.modules} - known)"
    )
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], capture_output=True, check=True
    )
    assert run.stdout.split() == [b"_vitops_vllm"]


def test_on_registers(monkeypatch):
    layers = SimpleNamespace(register=Mock())
    monkeypatch.setitem(sys.modules, "vitops.integrations.vllm.layers", layers)
    monkeypatch.setenv("VITOPS_VLLM", "1")
    _vitops_vllm.load()
    layers.register.assert_called_once_with()


def test_any_other_setting_is_refused(monkeypatch):
    monkeypatch.setenv("VITOPS_VLLM", "true")
    with pytest.raises(ValueError, match="VITOPS_VLLM must be 0 or 1, got 'true'"):
        _vitops_vllm.load()
