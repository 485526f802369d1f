"""The code of docs/vllm.md, and the benchmark behind its figures, each in a process of its own."""

import re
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


def test_benchmark():
    output = output_of("-m", "tools.vllm_bench", "--page", "4", "6", "--dtype", "float32")
    assert "vitops (cpu)" in output
    assert 0 < float(re.search(r"outputs differ by (\S+)", output)[1]) < 1e-5
