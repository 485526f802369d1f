"""docs/migrating.md against flash-attn's own Python code. Its samples' comments are the calls that they replace."""

import inspect
import re
import sys
from unittest import mock

import pytest
import torch

from tests.flash import libraries
from tests.support.docs import ROOT, run_samples

PAGE = "docs/migrating.md"


@pytest.fixture
def flash_attn_varlen_func(gpu):
    gpu.install(2)
    return sys.modules["flash_attn.flash_attn_interface"].flash_attn_varlen_func


@pytest.fixture
def rotary_layer(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.ops.triton.rotary", mock.Mock())
    return libraries.layer("2/flash_attn/layers/rotary.py")


def test_the_tables_have_every_parameter(flash_attn_varlen_func, rotary_layer):
    for function in (flash_attn_varlen_func, rotary_layer.apply_rotary_emb):
        section = (ROOT / PAGE).read_text().partition(f"## `{function.__name__}`")[2].partition("\n## ")[0]
        first_column = "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        assert set(re.findall(r"\w+", first_column)) == set(inspect.signature(function).parameters)


def test_attention(flash_attn_varlen_func):
    (call,) = re.findall(r"^# (flash_attn_varlen_func.*)", (ROOT / PAGE).read_text(), re.MULTILINE)
    torch.manual_seed(0)
    variables = run_samples(PAGE, flash_attn_varlen_func=flash_attn_varlen_func)
    torch.testing.assert_close(variables["out"], eval(call, variables), rtol=0, atol=4e-3)


def test_rotary(rotary_layer):
    torch.manual_seed(0)
    variables = run_samples(PAGE)
    cos, sin = variables["cos"].double(), variables["sin"].double()
    segments = variables["q"].double().split([7, 5])
    expected = torch.cat([rotary_layer.apply_rotary_emb_torch(x, cos[: len(x)], sin[: len(x)]) for x in segments])
    torch.testing.assert_close(variables["rotated"], expected.half())
