"""A soft cap, ALiBi and a grid's bias: what the conformance cases do not reach."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tests.triton_backend.test_packing import BAD_OFFSETS, DEVICE, normal, offsets_of
from vitops.cli.check import gpu
from vitops.kernels import reference
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall
from vitops.kernels.choice import registry, tiles, tuning
from vitops.kernels.triton import attention, attention_backward, launch
from vitops.kernels.triton.grid import patch_width
from vitops.kernels.triton.scores import _tanh

pytestmark = pytest.mark.usefixtures("repairs")


def call_of(q, k, v, offsets, **changes):
    return AttentionCall(q, k, v, offsets, offsets, None, 0.25, (-1, -1), **changes)


def both_ways(call, grad_out, forward=attention.run, backward=attention_backward.run):
    """out, lse by token, and the gradients."""
    out, lse = forward(call)
    fields = {name: getattr(call, name) for name in call.__dataclass_fields__ if name != "kernel"}
    return [out, lse.T, *backward(AttentionBackwardCall(**fields, out=out, lse=lse, grad_out=grad_out, grad_lse=None))]


def fenced(*shape):
    """On a GPU, a stray read shows as the NaN around it. The repaired interpreter raises."""
    return torch.full((3, *shape), torch.nan, dtype=torch.float16, device=DEVICE)[1].copy_(normal(*shape))


@pytest.mark.parametrize("grid", [None, (3, 5), (2, 19)], ids=["cap and ALiBi", "one patch", "two strips"])
@pytest.mark.parametrize("values", BAD_OFFSETS[:-1], ids=lambda values: str(values[:4]))
def test_bad_offsets_touch_nothing_outside_the_tensors(values, grid):
    q = fenced(80, 1, 16)
    bad = torch.tensor(values, dtype=torch.int32 if max(values) < 2**31 else torch.int64, device=DEVICE)
    if grid:
        changes = {"row_bias": fenced(80, 1, grid[0]), "column_bias": fenced(80, 1, grid[1])}
    else:
        changes = {"softcap": 2.0, "alibi_slopes": fenced(len(values) - 1, 1).float()}
    both_ways(call_of(q, q, q, bad, **changes), q)


@pytest.mark.parametrize(("grid", "length"), [((3, 5), 40), ((3, 5), 90), ((2, 19), 90), ((1, 1), 20)], ids=str)
def test_the_keys_of_a_segment_beyond_its_grid_are_hidden(grid, length):
    """Only the host can refuse such a segment. So it is held to a grid with more rows, all of -inf."""
    q, k, v, grad_out = normal(4, length, 1, 16)
    rows, columns = (fenced(length, 1, side) for side in grid)
    call = call_of(q, k, v, offsets_of([length]), row_bias=rows, column_bias=columns)
    padded = replace(call, row_bias=torch.nn.functional.pad(rows, (0, length), value=-torch.inf))
    expected = both_ways(padded, grad_out, reference.attention, reference.attention_backward)
    expected[5] = expected[5][..., : grid[0]]
    for got, right in zip(both_ways(call, grad_out), expected, strict=True):
        assert (got - right).double().norm() <= 2**-9 * max(right.double().norm(), 1)


def test_a_biased_segment_gets_the_same_bits_wherever_it_sits_and_whatever_its_neighbours_hold():
    inputs = [*normal(4, 37 + 75 + 9, 1, 16), normal(121, 1, 4), normal(121, 1, 20)]
    own = slice(37, 37 + 75)
    for x in inputs:
        x[: own.start] = x[own.stop :] = torch.nan

    def results(q, k, v, grad_out, rows, columns, lengths):
        return both_ways(call_of(q, k, v, offsets_of(lengths), row_bias=rows, column_bias=columns), grad_out)

    packed, alone = results(*inputs, [30, 0, 7, 75, 9]), results(*[x[own].clone() for x in inputs], [75])
    for got, expected in zip(packed, alone, strict=True):
        assert torch.equal(got[own], expected)


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["tokens", "heads", "places"])
def test_tables_further_apart_than_32_bits_reach(dim):
    shape, strides = (20, 3, 9), [27, 9, 1]
    strides[dim] = 2**31 // (shape[dim] - 1) + 2**11
    q, table, offsets = normal(20, 3, 16), normal(*shape), offsets_of([20])
    spread = torch.empty_strided(shape, strides, dtype=torch.float16, device=DEVICE).copy_(table)
    got, expected = (attention.run(call_of(q, q, q, offsets, row_bias=x, column_bias=x)) for x in (spread, table))
    torch.testing.assert_close(got, expected)


def test_a_cap_far_below_the_scale_makes_no_nan_of_a_zero_product():
    q = torch.zeros(3, 1, 16, dtype=torch.float16, device=DEVICE)
    out, _ = attention.run(replace(call_of(q, q, q + 1, offsets_of([3]), softcap=1e-30), scale=1e30))
    assert torch.equal(out, q + 1)


@triton.jit
def tanh_kernel(x, out, COUNT: tl.constexpr):
    tl.store(out + tl.arange(0, COUNT), _tanh(tl.load(x + tl.arange(0, COUNT)), True)[0])


def test_tanh_is_good_to_two_last_places():
    x = torch.cat([torch.logspace(-30, 30, 1024), torch.linspace(-11, 11, 3069)])
    x = torch.cat([x, torch.tensor([0, -torch.inf, torch.nan])]).to(DEVICE)
    out = torch.empty_like(x)
    tanh_kernel[(1,)](x, out, len(x))
    torch.testing.assert_close(out.double(), x.double().tanh(), rtol=2**-22, atol=0, equal_nan=True)


@pytest.mark.parametrize(("grid", "width"), [((64, 64), 16), ((14, 14), 16), ((40, 40), 8), ((7, 7), 8), ((75, 1), 4)])
def test_a_patch_has_the_shape_that_wastes_least(grid, width):
    assert patch_width(*grid, 64) == width


def test_changed_scores_do_not_take_tuned_tiles():
    q = normal(8, 1, 16)
    plain, tuned = call_of(q, q, q, offsets_of([8])), tiles.Tiles(*[tiles.Tile(256, 256, 8, 5)] * 4)
    with tuning.trying(q.device, tuning.Tuning(tiles={("float16", 16): tuned})):
        assert launch.tiles_for(plain) == tuned != launch.tiles_for(replace(plain, softcap=2.0))


def test_a_grid_whose_steps_would_overflow_is_declined():
    q = normal(8, 1, 16)
    call = call_of(q, q, q, offsets_of([8]), row_bias=q, column_bias=q[..., :1].expand(-1, -1, 2**23 + 1))
    assert registry.why_unable(registry.find("triton"), call) == "takes grids of up to 8388608 columns, got 8388609"


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
def test_the_checks_for_a_gpu_include_changed_scores(backend):
    step = gpu._Step(backend, torch.bfloat16, torch.device(DEVICE))
    results = step()
    assert {"capped grad_q", "biased grad_q"} <= set(results)
    step.assert_right(results)
