"""The grid ops against transformers' own loops, and against `F.interpolate`."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import drawn
from tests.support.packs import DEVICE
from vitops.meta.grid import assert_grid_on_device

vision_utils = pytest.importorskip("transformers.vision_utils")
ops = torch.ops.vitops

seeded = settings(drawn.seeded(40), suppress_health_check=())
grids = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=4)


def arguments(grid, merge_size):
    grid_thw = torch.tensor(grid, device=DEVICE) * torch.tensor([1, merge_size, merge_size], device=DEVICE)
    return grid_thw, int(grid_thw.prod(1).sum()), merge_size


def assert_padded(offsets, expected, patches, merge_size):
    padding = [patches] * (patches // merge_size**2 + 1 - len(expected))
    assert offsets.tolist() == expected.tolist() + padding


@seeded
@given(grids, st.integers(1, 3), st.integers(1, 5))
def test_bookkeeping(grid, merge_size, window_size):
    grid_thw, patches, _ = given_to_ops = arguments(grid, merge_size)
    positions = vision_utils.get_vision_position_ids(grid_thw, merge_size, include_temporal=True)
    assert torch.equal(ops.grid_positions(*given_to_ops), positions)
    assert_padded(ops.grid_cu_seqlens(*given_to_ops), vision_utils.get_vision_cu_seqlens(grid_thw), patches, merge_size)
    assert ops.grid_cu_seqlens(*given_to_ops, False).tolist() == [0, *grid_thw.prod(1).cumsum(0).tolist()]
    order, offsets = ops.grid_windows(*given_to_ops, window_size)
    stock_order, stock_offsets = vision_utils.get_vision_window_index(grid_thw, merge_size, window_size * merge_size, 1)
    assert order.tolist() == stock_order.tolist()
    assert_padded(offsets, stock_offsets, patches, merge_size)


@seeded
@given(grids, st.integers(1, 6), st.sampled_from(["bilinear", "bicubic"]), st.booleans())
def test_interpolation(grid, side, mode, align_corners):
    table = torch.arange(side * side, dtype=torch.float64, device=DEVICE).cos()
    indices, weights = ops.grid_interpolation(*arguments(grid, 1), side, mode, align_corners)
    expected = [
        F.interpolate(table.view(1, 1, side, side), size, mode=mode, align_corners=align_corners)
        .flatten()
        .repeat(frames)
        for frames, *size in grid
    ]
    torch.testing.assert_close((table[indices] * weights).sum(1), torch.cat(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "grid", [[[1, 4, 2]], [[1, 4, 4], [0, 2, 2]], [[1, -4, -4]], [[1, 1, 16]], [[2**62 + 4, 2, 2]]], ids=str
)
def test_the_assertion_that_a_gpu_runs(grid):
    assert_grid_on_device(torch.tensor([[1, 2, 4], [2, 2, 2]]), 16, 2)
    with pytest.raises(RuntimeError, match="grid_thw must be"):
        assert_grid_on_device(torch.tensor(grid), 16, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda grid: ops.grid_positions(grid.float(), 4, 2), TypeError, "grid_thw must be int32 or int64"),
        (
            lambda grid: ops.grid_positions(grid[0], 4, 2),
            ValueError,
            r"grid_thw must be \[images, 3\], got shape \[3\]",
        ),
        (lambda grid: ops.grid_positions(grid, 4, 0), ValueError, "merge_size must be at least 1, got 0"),
        (lambda grid: ops.grid_positions(grid * 10**4, 4 * 10**12, 2), ValueError, "num_patches.*got 4000000000000"),
        (lambda grid: ops.grid_cu_seqlens(grid.to("meta"), 10**12, 2), ValueError, "num_patches.*got 1000000000000"),
        (lambda grid: ops.grid_cu_seqlens(grid[:0], 0, 2**40), ValueError, "merge_size must be at most 32768"),
        (lambda grid: ops.grid_interpolation(grid, 4, 2, 2**40, "bicubic", True), ValueError, "table_size must be at"),
        (lambda grid: ops.grid_windows(grid, 4, 2, 0), ValueError, "window_size must be at least 1, got 0"),
        (lambda grid: ops.grid_interpolation(grid, 4, 2, 3, "area", True), ValueError, "mode must be one of.*'area'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.tensor([[1, 2, 2]]))
