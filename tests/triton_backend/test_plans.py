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


@pytest.mark.skipif(torch.cuda.is_available(), reason="the conformance cases replay plans on the real driver")
def test_a_replay_has_the_new_addresses():
    with worker(TRITON_INTERPRET=None) as pool:
        _, replayed, planned = pool.submit(launches_seen).result()
    assert replayed == planned
    launches, plans, words = replayed
    assert (launches, plans, [word for word in words if isinstance(word, str)]) == (1, 1, list("qkvo"))
