"""Any mask gives SDPA's values and gradients. Padding, segments and windows do so on our ops."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.support.drawn import for_all
from vitops.integrations.transformers.interface.naming import attention


def check(mask, layer=None):
    rows, _, queries, keys = mask.shape
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(rows, heads, n, 4, generator=generator, dtype=torch.float64, requires_grad=True)
        for heads, n in ((4, queries), (2, keys), (2, keys))
    ]
    out, _ = attention(layer or SimpleNamespace(num_key_value_groups=2), *inputs, mask, scaling=0.7)
    q, k, v = inputs
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.7, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(out, expected)
    if mask.dtype == torch.bool:  # under terms that hide every key, SDPA's own gradients are not those of its output
        torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (out, expected)))


@st.composite
def usual_masks(draw):
    keys, rows = draw(st.integers(2, 12)), draw(st.integers(1, 3))
    queries = draw(st.just(keys) | st.integers(1, keys))
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    left, right = draw(st.sampled_from([99, 1, 3])), draw(st.sampled_from([99, 0, 2]))
    mask = ((ahead >= -left) & (ahead <= right)).expand(rows, 1, -1, -1).clone()
    if queries == keys and draw(st.booleans()):
        segment = torch.tensor(sorted(draw(st.lists(st.integers(0, 2), min_size=keys, max_size=keys))))
        return mask & (segment == segment[:, None])
    for row in mask[1:]:
        count = draw(st.integers(0, keys))
        row[..., slice(count, None) if draw(st.booleans()) else slice(count)] = False
    return mask


def as_terms(mask):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, torch.finfo(torch.float64).min)


def test_usual_masks_run_on_our_ops(our_calls):
    @for_all(usual_masks(), st.booleans(), examples=150)
    def run(mask, is_additive):
        our_calls.clear()
        check(as_terms(mask) if is_additive else mask)
        assert len(our_calls) == 1


@pytest.mark.filterwarnings("ignore:vitops")
def test_any_mask():
    @for_all(usual_masks(), st.lists(st.integers(0, 999), max_size=3), examples=150)
    def run(mask, flipped):
        for place in flipped:
            mask.view(-1)[place % mask.numel()] ^= True
        check(mask)


def test_a_mask_that_is_edited_between_passes(our_calls):
    mask, layer = torch.ones(2, 1, 6, 6, dtype=torch.bool), SimpleNamespace(num_key_value_groups=2)
    check(mask, layer)
    mask.numpy()[1, :, :, 4:] = False  # which torch does not count as a write
    check(mask, layer)
    assert [call.lengths_k for call in our_calls] == [[6, 6], [6, 4]]
