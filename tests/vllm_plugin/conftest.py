from collections import Counter
from importlib.util import find_spec

import pytest

from tools.vllm_tower import world_of_one
from vitops.kernels import dispatch


@pytest.fixture(scope="session")
def vllm_world():
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM: run `make test-vllm`")
    with world_of_one():
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    """How often each of our kernels has run, in eager or in compiled code."""
    counts = Counter()

    def count(name):
        run = getattr(dispatch, name)

        def counted(*args):
            results = run(*args)  # The dry run that names the backend for the log does not return.
            counts[name] += 1
            return results

        monkeypatch.setattr(dispatch, name, counted)

    count("attention")
    count("rotary")
    return counts
