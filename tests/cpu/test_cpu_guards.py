"""The library's own checks, reached with none of the ops' checks before them."""

from dataclasses import replace

import pytest
import torch

from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall, RotaryCall
from vitops.kernels.cpu import abi, peak

X = torch.ones(8, 2, 4)
GOOD = torch.tensor([0, 3, 8])
BAD_OFFSETS = [[0, 8, 16], [0, 6, 3], [0, -1, 8], [3, 5, 8], [-4, 0, 8], [0, 2**31 - 1, 8], [0, 3, -(2**31)], [0, 8, 9]]

pytestmark = pytest.mark.usefixtures("loaded")


def fields(q_offsets=GOOD, k_offsets=GOOD, window=(-1, -1)):
    return X, X, X, q_offsets, k_offsets, None, 1.0, window


@pytest.mark.parametrize("side", ["q_offsets", "k_offsets"])
@pytest.mark.parametrize(
    "offsets",
    [torch.tensor(values, dtype=kind) for values in BAD_OFFSETS for kind in (torch.int32, torch.int64)]
    + [torch.tensor([0, 2**63 - 1, -(2**63)]), torch.tensor([0, 2**32 + 3, 2**32 + 8])],
    ids=lambda offsets: f"{offsets.tolist()} {offsets.dtype}",
)
def test_bad_offsets(offsets, side):
    given = fields(**{side: offsets})
    with pytest.raises(ValueError, match="cu_seqlens"):
        abi.attention(AttentionCall(*given))
    with pytest.raises(ValueError, match="cu_seqlens"):
        abi.attention_backward(AttentionBackwardCall(*given, X, torch.ones(2, 8), X, None))


def test_the_widest_window_does_not_overflow():
    out, _ = abi.attention(AttentionCall(*fields(window=(2**63 - 1, 2**63 - 1))))
    torch.testing.assert_close(out, X)


def test_sizes_that_do_not_fit():
    wide_table = torch.ones(8, 3)
    three_heads = torch.ones(8, 3, 4)
    with pytest.raises(ValueError, match="do not fit"):
        abi.attention(replace(AttentionCall(*fields()), k=three_heads, v=three_heads))
    with pytest.raises(ValueError, match="do not fit"):
        abi.rotary_attention(RotaryAttentionCall(*fields(), wide_table, wide_table, False))
    with pytest.raises(ValueError, match="do not fit"):
        abi.rotary(RotaryCall((X[None],), wide_table[None], wide_table[None], False, False))


@pytest.mark.parametrize(("side", "window"), [(2, (-1, -1)), (4, (3, -1))])
def test_a_grid_that_does_not_fit(side, window):
    tables = {"row_bias": X[..., :side], "column_bias": X[..., :side]}
    with pytest.raises(ValueError, match="do not fit"):
        abi.attention(AttentionCall(*fields(window=window), **tables))
    with pytest.raises(ValueError, match="do not fit"):
        abi.attention_backward(AttentionBackwardCall(*fields(window=window), X, torch.ones(2, 8), X, None, **tables))


def test_an_instruction_set_that_the_processor_lacks(loaded, monkeypatch):
    monkeypatch.setattr(loaded, "isa", loaded.widest_isa + 1)
    with pytest.raises(ValueError, match="do not fit"):
        abi.attention(AttentionCall(*fields()))


def test_too_many_segments_to_allocate():
    offsets = torch.zeros(1, dtype=torch.int32).expand(2**60)
    with pytest.raises(MemoryError, match="working memory"):
        abi.attention(AttentionCall(*fields(offsets, offsets)))


def test_peak_refuses_float64():
    with pytest.raises(TypeError, match="float64"):
        peak.peak_flops(torch.float64)


def test_the_peak_counts_every_operation(loaded, dtype, isa):
    if not hasattr(loaded, "spin"):
        pytest.skip("the server has no such entry point")
    per_round = {"portable": (8 * 8, 16 * 8), "avx2": (12 * 16,), "avx512": (16 * 32,), "avx512_bf16": (16 * 64,)}
    assert abi.spin(dtype, 10) / 10 in per_round[isa]
