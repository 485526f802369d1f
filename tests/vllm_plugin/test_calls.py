"""vLLM's offsets, with no vLLM."""

import pytest
import torch

from vitops.integrations.vllm import calls
from vitops.testing import _oracle as oracle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_qkv(rows, tokens, keys=None):
    torch.manual_seed(0)
    shapes = [(rows, tokens, 4, 8), *[(rows, keys or tokens, 2, 8)] * 2]
    return [torch.randn(shape, dtype=torch.float64, device=DEVICE) for shape in shapes]


def attend(qkv, offsets, function=calls.attend):
    return function(*qkv, offsets and torch.tensor(offsets, dtype=torch.int32, device=DEVICE), scale=0.3)


def exact(qkv, lengths, k_lengths=None):
    packed = [x.flatten(0, 1) for x in qkv]
    return oracle.attention(*packed, lengths, k_lengths or lengths, scale=0.3)[0].view(qkv[0].shape)


@pytest.mark.parametrize(
    ("rows", "offsets", "lengths"),
    [
        pytest.param(3, None, (6, 6, 6), id="no offsets"),
        pytest.param(1, [0, 2, 6], (2, 4), id="one row"),
        pytest.param(2, [0, 2, 6], (2, 4, 2, 4), id="the same in each row"),
        pytest.param(1, [0, 0, 2, 5, 0], (0, 2, 3), id="zeros at both ends"),
        pytest.param(1, [0, 2, 5, 5, 5], (2, 3), id="padded with the last"),
        pytest.param(1, [0, 0, 0], (), id="all padding"),
    ],
)
def test_offsets(rows, offsets, lengths):
    qkv = make_qkv(rows, 6)
    out = attend(qkv, offsets)
    torch.testing.assert_close(out, exact(qkv, lengths))
    assert out.is_contiguous()


def test_keys_of_another_length():
    qkv = make_qkv(3, 1, keys=4)
    torch.testing.assert_close(attend(qkv, None), exact(qkv, (1, 1, 1), (4, 4, 4)))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 4, 2, 6], "must never fall, got 2 after 4"),
        ([0, 64, 192], "must end at or before the 6 tokens"),
    ],
)
def test_other_offsets_are_refused(offsets, message):
    with pytest.raises(ValueError, match=message):
        calls.attend(*make_qkv(1, 6), torch.tensor(offsets), scale=1.0)


def test_one_graph_for_every_size():
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(calls.attend, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=True)
    for offsets, lengths in (([0, 2, 6], (2, 4)), ([0, 3, 4, 9], (3, 1, 5))):
        qkv = make_qkv(1, sum(lengths))
        torch.testing.assert_close(attend(qkv, offsets, compiled), exact(qkv, lengths))
    assert len(graphs) == 1
