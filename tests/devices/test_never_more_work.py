"""On each device that we claim, a patched tower's kernel calls, bytes written and waits, beside stock's."""

import json
from itertools import product
from pathlib import Path

import pytest
import torch

from tests.support.fresh import output_of
from tests.support.towers import BY_NAME, GRID_NAMES, ONE_OF_EACH_KIND, ONE_OF_EACH_LAYOUT, make_tower

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="a PrivateUse1 device in Python needs torch 2.11")

# These take the memory-efficient kernel, plain SDPA, a flash kernel and our CPU kernel.
MAIN_DEVICES = [("sm_75", "float16"), ("mps", "float16"), ("sm_90", "bfloat16"), ("cpu", "float32")]
OTHER_DEVICES = [
    *[(name, "float16") for name in ("sm_70", "xpu")],
    *[(name, "bfloat16") for name in ("sm_75", "sm_80", "gfx942")],
    ("sm_90", "float32"),
]
ONE_IMAGE, SEVERAL = [(1, 9, 7)], [(1, 5, 6), (2, 3, 3)]
# Once a pass, a tower checks its rotary frequencies on the device, and its patch embedding is a product and a sum.
MORE_KERNELS = {"in blocks": 0, "around blocks": 24, "backward": 1}
MORE_BYTES = {"in blocks": 1, "around blocks": 1.05, "backward": 1}
# These read a mask or sizes once a pass, and so skip padding or a T by T mask. No count here shows that gain.
SKIP_ARITHMETIC = ("pixtral", "siglip2", "gemma4")


def faults_of(case, found):
    _, dtype, family, _, _ = case
    ours, stock = found["ours"], found["stock"]
    assert all(work["kernels"] and work["written"] for work in (*ours.values(), *stock.values()))
    if max(found["errors"]) > {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}[dtype]:
        yield f"errors of {found['errors']}"
    for part, work in ours.items():
        if len(work["kernels"]) > len(stock[part]["kernels"]) + MORE_KERNELS[part]:
            yield f"{part}: {len(work['kernels'])} kernel calls, and stock has {len(stock[part]['kernels'])}"
        if work["written"] > stock[part]["written"] * MORE_BYTES[part]:
            yield f"{part}: {work['written']} bytes, and stock has {stock[part]['written']}"
    waits = [sum(len(work["waits"]) for work in each.values()) for each in (ours, stock)]
    if waits[0] > waits[1]:
        yield f"{waits[0]} waits, and stock has {waits[1]}"
    if family in (*GRID_NAMES, "idefics3") and ours["in blocks"]["waits"]:
        yield f"the blocks wait in {ours['in blocks']['waits']}"


def assert_never_more_work(cases):
    pytest.importorskip("accelerate")
    script = Path(__file__).with_name("count_towers.py").read_text()
    lines = output_of(script, json.dumps(cases), CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET=None).splitlines()
    results = zip(cases, map(json.loads, lines), strict=True)
    faults = [f"{case}: {fault}" for case, found in results for fault in faults_of(case, found)]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("devices", [MAIN_DEVICES, pytest.param(OTHER_DEVICES, marks=pytest.mark.slow)], ids=str)
def test_each_device(devices):
    inputs = [(ONE_IMAGE, False), (SEVERAL, False), (ONE_IMAGE, True)]
    cases = [(*device, name, *each) for device, name, each in product(devices, ONE_OF_EACH_KIND, inputs)]
    # On a CPU we gather the real keys of padded tiles, which the benchmark shows to be faster than SDPA with a mask.
    assert_never_more_work([case for case in cases if (case[0], *case[2:4]) != ("cpu", "idefics3", SEVERAL)])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH_LAYOUT if name not in SKIP_ARITHMETIC])
def test_each_layout(name):
    make_tower(name)  # This skips a family that the installed transformers lacks.
    # On a device, this family resizes its table in the tower's dtype, and the simulation can in float32 alone.
    dtype = "float32" if BY_NAME[name].name == "cosmos3_edge" else "float16"
    # This family's own code copies from the host without waiting, which the stand-in for Metal spoils, in stock too.
    devices = "sm_75", "sm_90", "xpu" if name == "inkling2" else "mps"
    cases = product(devices, (ONE_IMAGE, SEVERAL), (False, True))
    assert_never_more_work([(device, dtype, name, grid, hooks) for device, grid, hooks in cases])
