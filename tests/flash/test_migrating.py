"""docs/migrating.md against flash-attn's own Python code. Its samples' comments are the calls that they replace."""

import inspect
import re
import sys
from unittest import mock

import pytest
import torch

from tests.flash import libraries
from tests.support.docs import ROOT, samples
from tests.support.fresh import output_of

PAGE = "docs/migrating.md"
INSTALL, *OP_SAMPLES = samples(PAGE)


def run_op_samples(**variables):
    exec("".join(OP_SAMPLES), variables)
    return variables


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
    variables = run_op_samples(flash_attn_varlen_func=flash_attn_varlen_func)
    torch.testing.assert_close(variables["out"], eval(call, variables), rtol=0, atol=4e-3)


def test_rotary(rotary_layer):
    torch.manual_seed(0)
    variables = run_op_samples()
    cos, sin = variables["cos"].double(), variables["sin"].double()
    segments = variables["q"].double().split([7, 5])
    expected = torch.cat([rotary_layer.apply_rotary_emb_torch(x, cos[: len(x)], sin[: len(x)]) for x in segments])
    torch.testing.assert_close(variables["rotated"], expected.half())


def test_complex_frequencies():
    variables = run_op_samples()
    pairs = torch.view_as_complex(variables["q"].double().unflatten(-1, (-1, 2)))
    expected = torch.view_as_real(pairs * variables["freqs_cis"][:, None]).flatten(-2)
    torch.testing.assert_close(variables["turned"], expected.half())


def test_install():
    check = "assert 'vitops' in flash_attn_varlen_func.__module__ or 'flash_attn_2_cuda' in __import__('sys').modules"
    output_of(INSTALL + check)
