"""The edges of the accuracy rule. Errors are counted in float32's floor at 1, so every value here is exact."""

import pytest
import torch

from vitops.testing._accuracy import assert_accurate

FLOOR = 4 * 2**-24


def assert_limit(limit, name, exact, pytorch_error=0, *, wrong=slice(None), message="error"):
    """An error of `limit` floors in the `wrong` values passes, and the next larger one fails."""
    pytorch, result = (exact + pytorch_error * FLOOR).float(), exact.float()
    result[wrong] += limit * FLOOR
    assert_accurate(name, result, exact, pytorch)
    result[wrong] = result[wrong].nextafter(torch.tensor(torch.inf))
    with pytest.raises(AssertionError, match=message):
        assert_accurate(name, result, exact, pytorch)


def full(shape, value=1):
    return torch.full(shape, value, dtype=torch.float64)


@pytest.mark.parametrize("name", ["out", "lse", "grad_q"])
@pytest.mark.parametrize(
    ("shape", "factor", "words"),
    [((1,), 4, "four times"), ((999,), 4, "four times"), ((1000,), 2, "twice"), ((10, 100), 2, "twice")],
)
def test_the_factor_is_four_under_1000_values(name, shape, factor, words):
    assert_limit(16 * factor, name, full(shape), pytorch_error=16, message=f"over {words} PyTorch's")


@pytest.mark.parametrize(
    ("name", "values", "factor"), [("out", 999, 4), ("out", 1000, 2), ("grad_q", 999, 4), ("grad_q", 1000, 4)]
)
def test_one_wrong_value(name, values, factor):
    assert_limit(16 * factor, name, full((values,)), pytorch_error=16, wrong=0, message="largest")


def test_rows_that_see_no_key_count_towards_the_size():
    exact = full((1000,))
    exact[0] = -torch.inf
    assert_limit(2, "lse", exact, wrong=slice(1, None))


@pytest.mark.parametrize(
    ("name", "value", "floor"),
    [("lse", 2**-6, 1), ("lse", -(2**-6), 1), ("lse", 8, 8), ("lse", -8, 8), ("out", 2**-6, 2**-6), ("out", 8, 8)],
)
def test_only_the_floor_of_lse_stops_shrinking_at_one(name, value, floor):
    assert_limit(2 * floor, name, full((1000,), value))


@pytest.mark.parametrize("name", ["lse", "grad_q"])
def test_a_result_that_cancels_to_zero_has_a_floor_of_eight(name):
    assert_limit(2 * 8, name, full((1000,), 0))
