"""The code of docs/vllm.md, in a process of its own."""

import subprocess
import sys

import pytest

from tests.support.docs import ROOT, samples

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("vllm_world")]


def output_of(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_sample():
    (sample,) = samples("docs/vllm.md")
    assert "Backend: cpu" in output_of("-c", sample)
