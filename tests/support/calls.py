"""Ways to call a tower, and a comparison that allows for stock raising."""

from contextlib import suppress

import pytest

from tests.support.towers import assert_near, layout_of, run


def precomputed(tower, inputs):
    """All the keywords that the tower takes in place of the grid, by transformers' own helpers."""
    from transformers import vision_utils

    layout, grid = layout_of(tower), inputs[1]
    merge = 1 if layout.raster else tower.config.spatial_merge_size
    found = {
        "position_ids": vision_utils.get_vision_position_ids(grid, merge, include_temporal=layout.clips),
        "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid, merge_temporal=layout.clips),
    }
    if layout.windows:
        windows = vision_utils.get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
        found["window_index"], found["cu_window_seqlens"] = windows
    if layout.position_table is not None:
        side = tower.get_submodule(layout.position_table).num_grid_per_side
        taps = vision_utils.get_vision_interpolation_indices_and_weights(grid, side, spatial_merge_size=merge)
        found["interp_indices"], found["interp_weights"] = taps
    return found


def assert_same_outcome(tower, stock, inputs, **options):
    """Returns whether stock ran."""
    expected = None
    with suppress(Exception):
        expected = run(stock, inputs, **options)
    if expected is None:
        with pytest.raises((TypeError, ValueError, RuntimeError, IndexError)):
            run(tower, inputs, **options)
    else:
        assert_near(run(tower, inputs, **options), expected)
    return expected is not None
