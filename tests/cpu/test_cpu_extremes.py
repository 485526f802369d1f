"""Very long segments, very large scores, and another OpenMP runtime."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import vitops
from tests.support.docs import ROOT


def by_sdpa(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)))[0].transpose(0, 1)


def ours(q, k, v):
    return vitops.varlen_attention(q, k, v, torch.tensor([0, len(q)]), torch.tensor([0, len(k)]))


def draw(queries, keys, head_size=64):
    generator = torch.Generator().manual_seed(keys)
    return [torch.randn(count, 1, head_size, generator=generator) for count in (queries, keys, keys, queries)]


def results(attend, q, k, v, upstream):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    return [out := attend(*leaves), *torch.autograd.grad(out, leaves, upstream)]


@pytest.fixture(scope="module", params=[(32, 50_000), (32, 200_000), (100_000, 300)], ids=str)
def long_call(request):
    """A function for an implementation's errors, and SDPA's. Every instruction set shares them."""
    q, k, v, upstream = draw(*request.param)
    inputs = q, k, v + 3, upstream + 3
    exact = results(by_sdpa, *(x.double() for x in inputs))

    def errors_of(attend):
        return [(x - y).norm().item() for x, y in zip(results(attend, *inputs), exact, strict=True)]

    return errors_of, errors_of(by_sdpa)


def test_float32_error_does_not_outgrow_sdpas(isa, long_call):
    errors_of, sdpas = long_call
    ratios = [a / b for a, b in zip(errors_of(ours), sdpas, strict=True)]
    assert ratios[0] <= 1.5
    assert max(ratios[1:]) <= 2, ratios


@pytest.mark.parametrize("tokens", [20, 64, 300])
def test_huge_scores_keep_their_gradients(isa, tokens):
    q, k, v, upstream = draw(tokens, tokens, 80)
    inputs = 1e4 * q, 1e4 * k, v, upstream
    found, exact = results(ours, *inputs), results(by_sdpa, *(x.double() for x in inputs))
    assert all(x.isfinite().all() for x in found)
    torch.testing.assert_close(found[3], exact[3].float())


def test_a_preloaded_openmp_runtime_is_the_one_in_use(tmp_path):
    source = """
        int teams;
        void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) { ++teams; body(data); }
    """
    runtime = tmp_path / "runtime.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", runtime], input=source, text=True, check=True)
    code = (
        "import ctypes, torch, vitops; torch.set_num_threads(2); q = torch.empty(999, 4, 64);"
        "teams = ctypes.c_int.in_dll(ctypes.CDLL(None), 'teams'); before = teams.value;"
        "vitops.varlen_attention(q, q, q, torch.tensor([0, 999])); assert teams.value == before + 1"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"LD_PRELOAD": str(runtime)}, check=True)
