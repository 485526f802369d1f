"""Each op under `fullgraph=True` with Inductor."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import vitops
from tests.support.packs import DEVICE, assert_right, pack
from vitops.testing._samples import op_names, samples


def is_trained(x):
    return isinstance(x, torch.Tensor) and x.requires_grad


def with_neighbours(op):
    """Inductor reads the outputs by the fake's strides only if it has code of its own to run on them."""
    return lambda *arguments: [output * 2 for output in tree_leaves(op(*arguments))]


@pytest.mark.parametrize("name", op_names())
def test_inference(name, graphs):
    function = with_neighbours(getattr(torch.ops.vitops, name))
    arguments = next(samples(name, torch.float32, DEVICE))
    with torch.no_grad():
        compiled = torch.compile(function, fullgraph=True, dynamic=True)
        torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=0, atol=0)
    assert graphs() == 1


@pytest.mark.parametrize("name", ["varlen_attention", "rotary_attention", "grid_bias_attention", "rotary", "rotary_qk"])
def test_training(name):
    def gradients(function):
        outputs = function(*arguments)
        return torch.autograd.grad(outputs, list(filter(is_trained, arguments)), [x.detach().cos() for x in outputs])

    function = with_neighbours(getattr(torch.ops.vitops, name))
    arguments = next(samples(name, torch.float32, DEVICE))
    torch.testing.assert_close(gradients(torch.compile(function, fullgraph=True, dynamic=True)), gradients(function))


def test_one_graph_follows_new_offsets_and_sizes(graphs):
    compiled = torch.compile(vitops.varlen_attention, fullgraph=True, dynamic=True)
    for lengths in [(5, 9, 3, 4), (9, 0, 11, 1), (40, 2), (7,)]:
        q, k, v, cu_seqlens = pack(lengths)
        assert_right(compiled(q, k, v, cu_seqlens), q, k, v, lengths)
    assert graphs() == 1


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_max_seqlen_never_recompiles_through_the_wrapper(kind, graphs):
    def attend(q, k, v, cu_seqlens, max_seqlen):
        return vitops.varlen_attention(q, k, v, cu_seqlens, max_seqlen=max_seqlen)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    q, k, v, cu_seqlens = pack((5, 9))
    for hint in (9, 0, 1, 4, 100):
        assert_right(compiled(q, k, v, cu_seqlens, kind(hint)), q, k, v, (5, 9))
    assert graphs() == 1


def test_max_seqlen_is_symbolic_in_the_schema(graphs):
    def attend(q, k, v, cu_seqlens, max_seqlen):
        return torch.ops.vitops.varlen_attention(q, k, v, cu_seqlens, None, max_seqlen)[0]

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    q, k, v, cu_seqlens = pack((5, 9))
    for hint in (9, 10, 100):
        assert_right(compiled(q, k, v, cu_seqlens, hint), q, k, v, (5, 9))
    assert graphs() == 1


def test_one_graph_follows_new_grids_and_slopes(graphs):
    def attend(q, k, v, rows, columns, cu_seqlens, slopes):
        capped = vitops.varlen_attention(q, k, v, cu_seqlens, softcap=2.0, alibi_slopes=slopes)
        return capped + vitops.grid_bias_attention(q, k, v, rows, columns, cu_seqlens)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, grid in [((5, 9, 3, 4, 6), (4, 7)), ((40, 2, 7), (5, 9))]:
        q, k, v, cu_seqlens = pack(lengths)
        tables = (torch.arange(size, device=DEVICE).cos().repeat(*q.shape[:2], 1) for size in grid)
        arguments = q, k, v, *tables, cu_seqlens, q[: len(lengths), :, 0].abs()
        assert torch.equal(compiled(*arguments), attend(*arguments))
    assert graphs() == 1


def test_bad_offsets_raise_from_compiled_code():
    q, k, v, _ = pack((5, 3))
    with pytest.raises(ValueError, match="cu_seqlens must never fall"):
        torch.compile(vitops.varlen_attention, fullgraph=True)(q, k, v, torch.tensor([0, 6, 3, 8]))


def test_autocast():
    q, k, v, cu_seqlens = pack((5, 3))
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        out = torch.compile(vitops.varlen_attention, fullgraph=True)(q, k, v.bfloat16(), cu_seqlens)
    assert torch.equal(out, vitops.varlen_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), cu_seqlens))


def test_tables(graphs):
    def tables(positions):
        return vitops.axial_tables(positions, 80), vitops.mrope_tables(
            positions.T, 16, (3, 5), interleaved_sections=True
        )

    compiled = torch.compile(tables, fullgraph=True, dynamic=True)
    for tokens in (7, 30):
        positions = torch.arange(2 * tokens, device=DEVICE).view(-1, 2)
        torch.testing.assert_close(compiled(positions), tables(positions))
    assert graphs() == 1
