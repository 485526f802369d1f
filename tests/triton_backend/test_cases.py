"""The conformance cases, on a GPU or else under the repaired interpreter."""

import pytest
import torch

from tests.support.cases import check_on_one_forward_pass
from vitops.kernels.triton import MAX_HEAD_SIZE
from vitops.kernels.triton.interpreter import is_interpreted
from vitops.testing import CASES
from vitops.testing._attention_case import AttentionCase
from vitops.testing._grid_bias_case import GridBiasCase
from vitops.testing._rotary_case import RotaryCase

DEVICE = "cpu" if is_interpreted() else "cuda"
pytestmark = pytest.mark.usefixtures("repairs", "shared_oracle")

# Every case runs in bfloat16. The other dtypes run the same code, so `make test` has only these in them.
IN_EVERY_DTYPE = {
    "ragged", "scores past float16", "gradient of lse", "window, separate keys", "fused, head size 72",
    "NaN in a neighbour", "soft cap, negative scale", "grid bias, one column",
}  # fmt: skip


def check_both_ways(case, dtype):
    if is_interpreted():
        check_on_one_forward_pass(case, "triton", dtype, DEVICE)
    else:
        case.check("triton", dtype, DEVICE)
        case.check("triton", dtype, DEVICE, backward=True)


def runs():
    for case in CASES:
        if case.head_size <= MAX_HEAD_SIZE and not (case.large and is_interpreted()):
            is_rotary = isinstance(case, RotaryCase)
            for dtype in [torch.bfloat16, torch.float16, torch.float32, *[torch.float64] * is_rotary]:
                quick = dtype == torch.bfloat16 or case.name in IN_EVERY_DTYPE or (is_rotary and case.heads < 16)
                yield pytest.param(case, dtype, id=f"{case.name}-{dtype}", marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize(("case", "dtype"), list(runs()))
def test_conformance(case, dtype):
    check_both_ways(case, dtype)


@pytest.mark.parametrize(
    "case",
    [
        AttentionCase("a tile with three long chunks", (140, 65, 70), heads=1, window=(70, 3)),
        AttentionCase("fused, grouped, long", (3, 100, 64, 65), heads=4, k_heads=2, pairs=8, interleaved=True, tail=70),
        AttentionCase("fused, widest pieces", (40,), heads=1, head_size=256, pairs=25),
        AttentionCase("fused, float64 tables", (70, 9), heads=1, pairs=8, table_dtype=torch.float64),
        AttentionCase("fused, negative scale", (70, 9), heads=1, pairs=8, scale=-0.3),
        AttentionCase("NaN between long segments", (70, 90, 80), heads=1, nan_segment=1),
        AttentionCase("a search of three rounds", (*[0] * 700, 5, *[0] * 1500, 70, 0, 3, *[0] * 99), heads=1, tail=4),
        GridBiasCase("a grid of one patch", (49, 0, 20, 1), heads=1, grid=(7, 7), hides=True, tail=70),
        GridBiasCase("more patches than chunks", (51, 40), heads=1, grid=(3, 17), tail=2),
        GridBiasCase("a grid far larger than its segments", (30, 3), heads=1, grid=(40, 64)),
        AttentionCase("ALiBi, whole blocks, separate keys", (70,), (200,), heads=1, slopes="by head"),
        AttentionCase("the largest cap", (40,), heads=1, softcap=1e30),
    ],
    ids=lambda case: case.name,
)
def test_cases_aimed_at_these_kernels(case):
    check_both_ways(case, torch.bfloat16)
