"""A kept launch plan hands the driver what Triton's own path would."""

import ctypes

import pytest
import torch

from tests.support.fresh import worker
from tools.stand_in_gpu import stand_in_gpu


def launches_seen():
    """For new tensors of one layout: the last launch when planned anew, and when replayed."""
    import vitops
    from vitops.kernels.known_offsets import known_offsets

    seen = []
    with stand_in_gpu() as driver:
        from vitops.kernels.triton import launch

        ctypes.c_int.in_dll(driver, "logged_parameters").value = 12
        count, words = ctypes.c_int.in_dll(driver, "launches"), (ctypes.c_uint32 * 12).in_dll(driver, "parameters")
        offsets, tables = known_offsets([0, 64, 128], torch.device("cpu")), torch.zeros(2, 128, 8)
        first, second = torch.zeros(2, 3, 128, 2, 16, dtype=torch.bfloat16)
        for qkv, forget in (([first[0]] * 3, True), (second, False), (second, True)):
            if forget:
                launch.plans.clear()
            before = count.value
            out = vitops.rotary_attention(*qkv, *tables, offsets)
            addresses = {x.data_ptr() % 2**32: name for name, x in zip("qkvo", (*qkv, out), strict=True)}
            seen.append((count.value - before, len(launch.plans), [addresses.get(word, word) for word in words]))
    return seen


def plans_after_each_change():
    """How many plans there are after each call, and whether a replay has the addresses of new tables."""
    import vitops
    from vitops.kernels.known_offsets import known_offsets

    counts = []
    with stand_in_gpu() as driver:
        from vitops.kernels.triton import launch

        offsets, q = known_offsets([0, 64, 128], torch.device("cpu")), torch.zeros(128, 2, 16, dtype=torch.bfloat16)
        with vitops.use_backend("triton"):
            for softcap in (None, 2.0, 3.0, 2.0):
                vitops.varlen_attention(q, q, q, offsets, softcap=softcap)
                counts.append(len(launch.plans))
            ctypes.c_int.in_dll(driver, "logged_parameters").value = 28
            for tables in torch.zeros(2, 2, 128, 2, 8, dtype=torch.bfloat16):
                vitops.grid_bias_attention(q, q, q, *tables, offsets)
                counts.append(len(launch.plans))
        words = (ctypes.c_uint32 * 28).in_dll(driver, "parameters")
        return counts, [table.data_ptr() % 2**32 in words for table in tables]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the conformance cases replay plans on the real driver")
def test_a_plan_is_for_one_cap_and_for_any_tables():
    with worker(TRITON_INTERPRET=None) as pool:
        assert pool.submit(plans_after_each_change).result() == ([1, 2, 3, 3, 4, 4], [True, True])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the conformance cases replay plans on the real driver")
def test_a_replay_has_the_new_addresses():
    with worker(TRITON_INTERPRET=None) as pool:
        _, replayed, planned = pool.submit(launches_seen).result()
    assert replayed == planned
    launches, plans, words = replayed
    assert (launches, plans, [word for word in words if isinstance(word, str)]) == (1, 1, list("qkvo"))
