"""The soft cap, ALiBi and the grid's bias, in all but their values, which the conformance cases judge."""

from math import inf, nan

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import vitops
from tests.ops.test_memory import LargestTensor
from vitops.kernels import blocks, composed_bias, reference
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall
from vitops.testing import CASES

X, OFFSETS = torch.ones(12, 2, 8), torch.tensor([0, 5, 12])
ROWS, COLUMNS = torch.zeros(12, 2, 3), torch.zeros(12, 2, 4)
NEW_CASES = [case for case in CASES if case.features and not case.large]


def test_the_formula_by_hand():
    q, k, v = (
        torch.tensor(values, dtype=torch.float64).view(3, 1, 1) for values in ([1, 2, 3], [4, 0, -1], [1, 10, 100])
    )
    offsets, slopes = torch.tensor([0, 3]), torch.tensor([0.5])
    out = vitops.varlen_attention(q, k, v, offsets, scale=1.0, softcap=2.0, alibi_slopes=slopes)
    scores = 2 * torch.tensor([2.0, 0.0, -0.5], dtype=torch.float64).tanh() - torch.tensor([0, 0.5, 1])
    torch.testing.assert_close(out[0, 0, 0], scores.softmax(0) @ v.flatten())
    rows, columns = (torch.tensor(values).double().expand(3, 1, 2) for values in ([0.25, 1.0], [2.0, -inf]))
    out = vitops.grid_bias_attention(q, k, v, rows, columns, offsets, scale=1.0)
    torch.testing.assert_close(out[0, 0, 0], torch.tensor([6.25, -inf, 2.0]).double().softmax(0) @ v.flatten())


def test_a_query_that_is_masked_by_the_lowest_float_still_sees_no_hidden_key(each_backend):
    for dtype in each_backend.dtypes:
        q, v = X.to(each_backend.device, dtype), torch.ones(12, 2, 8, dtype=dtype, device=each_backend.device)
        rows, columns = q.new_full((12, 2, 3), torch.finfo(dtype).min), q.new_zeros(12, 2, 4)
        rows[..., 2], v[8:] = -inf, 100
        out = vitops.grid_bias_attention(q, q, v, rows, columns, torch.tensor([0, 12]))
        torch.testing.assert_close(out, torch.ones_like(out))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"softcap": -1.0}, ValueError, "softcap must be from .* got -1.0"),
        ({"softcap": nan}, ValueError, "got nan"),
        ({"softcap": inf}, ValueError, "got inf"),
        ({"softcap": torch.tensor(2.0)}, TypeError, "softcap must be a number"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"\[2\] or \[2, 2\], got \[3\]"),
        ({"alibi_slopes": torch.ones(1, 2)}, ValueError, r"got \[1, 2\]"),
        ({"alibi_slopes": torch.ones(())}, ValueError, r"got \[\]"),
        ({"alibi_slopes": torch.ones(2).long()}, TypeError, "alibi_slopes must be float"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, NotImplementedError, "detach them"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        vitops.varlen_attention(X, X, X, OFFSETS, **options)
    with pytest.raises(error, match=message):
        vitops.rotary_attention(X, X, X, X[:, 0, :4], X[:, 0, :4], OFFSETS, **options)


@pytest.mark.parametrize(
    ("rows", "columns", "error", "message"),
    [
        (ROWS[1:], COLUMNS, ValueError, r"row_bias must be .* \[12, 2\], got shape \[11, 2, 3\]"),
        (ROWS, COLUMNS[:, :1], ValueError, r"column_bias must be .* got shape \[12, 1, 4\]"),
        (ROWS, COLUMNS[..., :0], ValueError, r"columns > 0"),
        (ROWS[..., 0], COLUMNS, ValueError, r"got shape \[12, 2\]"),
        (ROWS.double(), COLUMNS, TypeError, "row_bias must have q's dtype, torch.float32, got torch.float64"),
        (ROWS, COLUMNS[..., :2], ValueError, "segment 1 of cu_seqlens has 7 tokens, .* 3 rows of 2 columns, 6 keys"),
    ],
)
def test_bad_tables(rows, columns, error, message):
    with pytest.raises(error, match=message):
        vitops.grid_bias_attention(X, X, X, rows, columns, OFFSETS)


def test_autocast_takes_the_tables_and_leaves_the_slopes(own_registry):
    calls = []
    kernel = lambda call: calls.append(call) or reference.attention(call)  # noqa: E731
    vitops.register_backend("logging", attention=kernel, features=["alibi_slopes", "grid_bias"])
    with torch.autocast("cpu"):
        vitops.grid_bias_attention(X, X, X, ROWS, COLUMNS, OFFSETS)
        vitops.varlen_attention(X, X, X, OFFSETS, alibi_slopes=torch.ones(2).half())
    assert {calls[0].dtype, calls[0].row_bias.dtype, calls[0].column_bias.dtype} == {torch.bfloat16}
    assert (calls[1].alibi_slopes.dtype, calls[1].alibi_slopes.shape) == (torch.float32, (2, 2))


def test_flops_are_those_of_the_products():
    def count(function, *more):
        with FlopCounterMode(display=False) as counter:
            function(X.clone().requires_grad_(), X, X, *more, OFFSETS).sum().backward()
        return counter.get_total_flops()

    assert count(vitops.grid_bias_attention, ROWS, COLUMNS) == count(vitops.varlen_attention) == 7 * 2 * 74 * 16


@pytest.mark.parametrize("composed", [False, True])
def test_no_tensor_grows_with_the_square(monkeypatch, composed):
    monkeypatch.setattr(blocks, "MAX_SCORES", 1000)

    def largest(rows):
        x, offsets = torch.ones(rows * 32, 2, 8), torch.tensor([0, rows * 32])
        fields = x, x, x, offsets, offsets, None, 1.0, (-1, -1)
        tables = {"row_bias": torch.zeros(len(x), 2, 32), "column_bias": torch.zeros(len(x), 2, 32)}
        run = composed_bias.run if composed else lambda kernel, call: kernel(call)
        with LargestTensor() as mode:
            out, lse = run(reference.attention, AttentionCall(*fields, **tables))
            run(reference.attention_backward, AttentionBackwardCall(*fields, out, lse, out, None, **tables))
        return mode.elements

    assert largest(32) <= 4 * largest(8)


def test_composition_serves_offsets_that_it_cannot_check():
    for values in ([0, 12], [0, 9, 3], [5, 2**31 - 1], [-7, -2]):
        offsets = torch.tensor(values)
        call = AttentionCall(
            X, X, X, offsets, offsets, None, 1.0, (-1, -1), row_bias=ROWS, column_bias=COLUMNS[..., :2]
        )
        out, _ = composed_bias.run(lambda plain: (plain.k[..., :8].clone(), torch.zeros(2, 12)), call)
        assert out.isfinite().all()


@pytest.fixture
def old_plugin(own_registry):
    """It takes every call, and knows of no change to the scores."""
    calls = []

    def kernel(call):
        assert (call.softcap, call.alibi_slopes, call.row_bias, call.column_bias) == (None,) * 4
        calls.append(call)
        return getattr(reference, call.kernel)(call)

    vitops.register_backend("old", attention=kernel, attention_backward=kernel)
    return calls


def test_an_old_plugin_never_sees_an_option(old_plugin):
    for case in NEW_CASES:
        case.check(None, torch.float32, backward=True)
        case.check("old", torch.float32, backward=True)
    assert not old_plugin
    assert vitops.explain(vitops.varlen_attention, X, X, X, OFFSETS, softcap=2.0).reasons["old"] == "takes no softcap"
    with vitops.use_backend("old"), pytest.raises(RuntimeError, match="takes no softcap and no alibi_slopes"):
        vitops.varlen_attention(X, X, X, OFFSETS, softcap=2.0, alibi_slopes=torch.ones(2))


def test_an_old_plugin_gets_the_bias_as_wider_heads_if_no_kernel_adds_it(old_plugin):
    q, k, v, rows, columns = (
        torch.randn(12, 2, 31, generator=torch.Generator().manual_seed(0)).double().split([8, 8, 8, 3, 4], 2)
    )
    out = vitops.grid_bias_attention(q, k, v, rows, columns, OFFSETS)  # The C++ kernel takes no float64.
    assert [call.q.shape[2] for call in old_plugin] == [15]
    with vitops.use_backend("reference"):
        torch.testing.assert_close(out, vitops.grid_bias_attention(q, k, v, rows, columns, OFFSETS))


@pytest.mark.parametrize("features", ["softcap", ["soft_cap"]])
def test_bad_features(own_registry, features):
    with pytest.raises(ValueError, match="features must be a collection of names from"):
        vitops.register_backend("new", attention=reference.attention, features=features)


@pytest.mark.parametrize("case", NEW_CASES, ids=lambda case: case.name)
def test_a_plugin_that_opts_in_behind_every_adapter(own_registry, case, shared_oracle):
    kernels = {"attention": reference.attention, "attention_backward": reference.attention_backward}
    demands = {"head_size": 96, "host_lengths": True, "contiguous": True}
    vitops.register_backend("new", **kernels, **demands, features=("softcap", "alibi_slopes", "grid_bias"))
    case.check("new", torch.float32)
    case.check("new", torch.float32, backward=True)
