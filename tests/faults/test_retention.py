"""What stays behind after many layouts. The conformance case counts Python's objects; here malloc's bytes count."""

import ctypes
import gc
from functools import lru_cache
from itertools import islice, product

import pytest
import torch

import vitops
from tests.support.towers import make_inputs, make_tower, run
from vitops.kernels import reference
from vitops.testing import CASES

CASES_BY_NAME = {case.name: case for case in CASES}


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2),
                ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))  # fmt: skip


def allocated_bytes():
    if (mallinfo2 := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        pytest.skip("needs glibc 2.33")
    gc.collect()
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return info.mapped + info.in_use


def bytes_left_by_a_layout(step):
    """On average over the second 500 of 1,000 pairs of sizes."""
    layouts, held = product(range(1, 41), range(1, 26)), []
    for _ in range(2):
        for sizes in islice(layouts, 500):
            step(*sizes)
        held.append(allocated_bytes())
    return (held[1] - held[0]) / 500


def train(first, second):
    q = torch.ones(first + second, 2, 16, dtype=torch.bfloat16, requires_grad=True)
    table = torch.ones(len(q), 8)
    vitops.rotary_attention(q, q, q, table, table, torch.tensor([0, first, len(q)])).sum().backward()


def test_the_cpu_kernel():
    with vitops.use_backend("cpu"):
        assert bytes_left_by_a_layout(train) < 64


@torch.no_grad()
def test_a_patched_tower(monkeypatch):
    def step(rows, columns):
        run(tower, [x.cpu() for x in make_inputs(tower, [(1, rows, 1), (1, 1, columns)])])

    # Stock or patched, oneDNN keeps a GELU kernel for each of the last 1,024 token counts.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    # These caches are bounded, and each reading would find them filled to another level.
    monkeypatch.setattr("vitops.kernels.choice.registry._MAX_KINDS", 1)
    monkeypatch.setattr("vitops.integrations.transformers.layouts.grid._MAX_CACHED_PATCHES", 0)
    tower = vitops.patch(make_tower().cpu())
    assert bytes_left_by_a_layout(step) < 64


def register_with_cache(key, size):
    """A backend that remembers the offsets that it saw under `key(call)`."""
    slot = lru_cache(size)(lambda _: [])

    def attention(call):
        remembered = slot(key(call))
        remembered.append(remembered.pop() if remembered else call.cu_seqlens.clone())
        call.cu_seqlens = call.cu_seqlens_k = remembered[0]
        return reference.attention(call)

    vitops.register_backend("caching", attention=attention)


@pytest.mark.parametrize("key", [lambda call: call.cu_seqlens.shape, lambda call: call.cu_seqlens.data_ptr()])
def test_the_replay_case_fails_a_stale_cache(own_registry, key):
    register_with_cache(key, 8)
    with pytest.raises(AssertionError, match="out"):
        CASES_BY_NAME["new offsets in the same tensor"].check("caching", torch.float32)


def test_a_cache_with_no_bound_is_found(own_registry, monkeypatch):
    monkeypatch.setattr("vitops.testing._history_cases._ROUNDS", 2)
    register_with_cache(lambda call: tuple(call.lengths), None)
    assert bytes_left_by_a_layout(train) > 64
    with pytest.raises(AssertionError, match=r"each new one still leaves .* Python objects behind"):
        CASES_BY_NAME["1,000 layouts"].check("caching", torch.float32)


def test_a_cache_with_a_bound_is_no_fault(own_registry):
    register_with_cache(lambda call: tuple(call.lengths), 700)
    CASES_BY_NAME["1,000 layouts"].check("caching", torch.float32)
