import cmath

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


@pytest.mark.parametrize(
    ("sections", "dealt_out", "owners"),
    [
        ((4, 2, 2), False, "00001122"),
        ((4, 2, 2), True, "01201200"),
        ((16, 24, 24), False, "0" * 16 + "1" * 24 + "2" * 24),  # Qwen2.5-VL
        ((24, 20, 20), True, "012" * 20 + "0000"),  # Qwen3-VL
        ((11, 11, 10), True, "012" * 10 + "01"),
        ((3, 0, 2), False, "00022"),
    ],
)
@pytest.mark.parametrize("neighbours", [False, True])
def test_mrope(sections, dealt_out, owners, neighbours):
    pairs, positions = len(owners), torch.tensor([[0, 1, 1, 1, 9], [0, 1, 2, 5, 9], [0, 4, 3, 7, 9]])
    angles = [[at[int(axis)] * 1e4 ** (-i / pairs) for i, axis in enumerate(owners)] for at in positions.T.tolist()]
    tables = vitops.mrope_tables(positions, 2 * pairs, sections, interleaved_sections=dealt_out)
    assert_angles(tables, angles)

    x = torch.randn(5, 1, 2 * pairs + 3, generator=torch.Generator().manual_seed(0))
    expected = x[:, 0].tolist()
    for row, row_angles in zip(expected, angles, strict=True):
        for pair, angle in enumerate(row_angles):
            a, b = (2 * pair, 2 * pair + 1) if neighbours else (pair, pair + pairs)
            turned = complex(row[a], row[b]) * cmath.exp(1j * angle)
            row[a], row[b] = turned.real, turned.imag
    torch.testing.assert_close(vitops.rotary(x, *tables, interleaved=neighbours)[:, 0], torch.tensor(expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: vitops.mrope_tables(p, 16, (4, 2, 1)), r"sum to half of rotary_size, 16, got \[4, 2, 1\]"),
        (lambda p: vitops.mrope_tables(p, 16, (9, 2, -3)), "sections must be counts"),
        (lambda p: vitops.mrope_tables(p[:0], 0, ()), r"sections must be counts.*got \[\]"),
        (lambda p: vitops.mrope_tables(p.T, 16, (4, 2, 2)), r"positions must be \[3 axes.*got shape \[5, 3\]"),
        (lambda p: vitops.axial_tables(p[0], 16), r"positions must be \[..., tokens, axes\]"),
        (lambda p: vitops.axial_tables(p.T, 16, theta=0), "theta must be positive, got 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(3, 5))
