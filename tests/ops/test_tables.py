import math

import pytest
import torch

import vitops


def assert_angles(tables, angles):
    angles = torch.tensor(angles, dtype=torch.float64)
    assert [table.dtype for table in tables] == [torch.float32] * 2
    torch.testing.assert_close(tables, (angles.cos(), angles.sin()), rtol=0, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize(("axes", "head_size", "pairs"), [(2, 80, 20), (2, 72, 18), (3, 80, 13)])
def test_axial(axes, head_size, pairs):
    positions = torch.arange(12 * axes).view(12, axes) % 29
    angles = [[p * 500 ** (-i / pairs) for p in token for i in range(pairs)] for token in positions.tolist()]
    with torch.autocast("cpu"):
        assert_angles(vitops.axial_tables(positions, head_size, theta=500), angles)


@pytest.mark.parametrize(("interleaved", "owners"), [(False, "00001122"), (True, "01201200")])
@pytest.mark.parametrize("neighbours", [False, True])
def test_mrope(interleaved, owners, neighbours):
    positions = torch.tensor([[0, 1, 1, 1, 9], [0, 1, 2, 5, 9], [0, 4, 3, 7, 9]])
    angles = [[token[int(axis)] * 1e4 ** (-i / 8) for i, axis in enumerate(owners)] for token in positions.T.tolist()]
    cos, sin = vitops.mrope_tables(positions, 16, (4, 2, 2), interleaved_sections=interleaved)
    assert_angles((cos, sin), angles)
    # A pair that starts as (1, 0) ends as (cos, sin) of its angle.
    x = torch.zeros(5, 1, 16)
    first, second = (6, 7) if neighbours else (3, 11)
    x[..., first] = 1
    turned = vitops.rotary(x, cos, sin, interleaved=neighbours)[3, 0]
    assert [turned[first], turned[second]] == pytest.approx([math.cos(angles[3][3]), math.sin(angles[3][3])], abs=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: vitops.mrope_tables(p, 16, (4, 2, 1)), r"sum to half of rotary_size, 16, got \[4, 2, 1\]"),
        (lambda p: vitops.mrope_tables(p, 16, (9, 2, -3)), "sections must be counts"),
        (lambda p: vitops.mrope_tables(p.T, 16, (4, 2, 2)), r"positions must be \[3 axes.*got shape \[5, 3\]"),
        (lambda p: vitops.axial_tables(p[0], 16), r"positions must be \[..., tokens, axes\]"),
        (lambda p: vitops.axial_tables(p.T, 16, theta=0), "theta must be positive, got 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(3, 5))
