"""Any call gives SDPA's values, gradients and strides. Padding, segments and windows do so on our op."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import vitops
from tests.support.drawn import for_all
from tests.support.encoders import Block
from vitops.integrations.attention import choice, masks
from vitops.integrations.attention.call import attention
from vitops.integrations.attention.graph import in_graph

pytestmark = pytest.mark.usefixtures("small_calls_reach_our_op")


def qkv(rows=2, queries=6, keys=6, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, 4, queries, 4), (rows, 2, keys, 4), (rows, 2, keys, 4)
    return [torch.randn(shape, generator=generator, dtype=dtype, requires_grad=True) for shape in shapes]


def check(mask, inputs=None, function=attention, **options):
    inputs, options = inputs or qkv(mask.shape[0], *mask.shape[2:]), {"scale": 0.7, "enable_gqa": True} | options
    out, expected = (each(*inputs, mask, **options) for each in (function, F.scaled_dot_product_attention))
    torch.testing.assert_close(out, expected)
    assert all(a == b for size, a, b in zip(out.shape, out.stride(), expected.stride(), strict=True) if size > 1)
    # Under floats that hide every key, SDPA's own gradients are not those of its output.
    if mask is None or mask.dtype == torch.bool:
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


def test_usual_masks_run_on_our_op(our_calls, monkeypatch):
    monkeypatch.setattr(masks, "_PIECE", 50)  # These masks are then read in pieces, as large ones are.

    @for_all(usual_masks(), st.booleans(), examples=150)
    def run(mask, is_additive):
        our_calls.clear()
        check(as_terms(mask) if is_additive else mask)
        assert len(our_calls) == 1


def test_any_mask():
    @for_all(usual_masks(), st.lists(st.integers(0, 999), max_size=3), st.booleans(), examples=150)
    def run(mask, flipped, is_in_a_graph):
        for place in flipped:
            mask.view(-1)[place % mask.numel()] ^= True
        check(mask, function=in_graph if is_in_a_graph else attention)


def test_a_mask_that_is_edited_between_calls(our_calls):
    mask = torch.ones(2, 1, 6, 6, dtype=torch.bool)
    check(mask)
    mask.numpy()[1, :, :, 4:] = False  # torch does not count this as a write.
    check(mask)
    assert [call.lengths_k for call in our_calls] == [[6, 6], [6, 4]]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (4, 9), (9, 4), (1, 5)])
@pytest.mark.parametrize("are_tokens_first", [False, True])
def test_no_mask(is_causal, queries, keys, are_tokens_first, our_calls):
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) if are_tokens_first else x for x in qkv(2, queries, keys)]
    check(None, inputs, is_causal=is_causal)
    assert len(our_calls) == (not is_causal or keys >= queries)


@pytest.mark.parametrize("shape", [(6, 6), (1, 6), (2, 1, 1, 6), (1, 1, 6, 6)])
def test_a_mask_that_broadcasts(shape, our_calls):
    mask, inputs = (torch.arange(6) < 4).expand(shape), qkv()
    torch.testing.assert_close(
        *(f(*inputs, mask, enable_gqa=True) for f in (attention, F.scaled_dot_product_attention))
    )
    assert [call.lengths_k for call in our_calls] == [[4, 4]]


UNFUSED = {
    "q by channel": lambda q, k, v: (q.mT.contiguous().mT, k, v),
    "k by channel": lambda q, k, v: (q, k.mT.contiguous().mT, v),
    "v with a stride of 2": lambda q, k, v: (q, k, v.repeat_interleave(2, 3)[..., ::2]),
    "a narrower v": lambda q, k, v: (q, k, v[..., :3]),
}
THREE_DIMS = {
    "no mask": lambda q, k, v: (q[0], k[0], v[0]),
    "one mask": lambda q, k, v: (q[0], k[0], v[0], (torch.arange(6) < 4).expand(1, 6, 6)),
    "a mask for each row": lambda q, k, v: (
        q[:2, 0],
        k[:2, 0],
        v[:2, 0],
        torch.arange(6) < torch.tensor([[[4]], [[6]]]),
    ),
    "the mask alone": lambda q, k, v: (q, k, v, as_terms((torch.arange(6) < 4).expand(1, 6, 6))),
}


@pytest.mark.parametrize("function", [attention, in_graph])
@pytest.mark.parametrize("name", THREE_DIMS)
def test_calls_of_three_dimensions(name, function, our_calls):
    def outcome(function):
        leaves = qkv()
        out = function(
            *THREE_DIMS[name](*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in leaves)), enable_gqa=True
        )
        return out, torch.tensor(out.stride()), torch.autograd.grad(out.sin().sum(), leaves)

    torch.testing.assert_close(outcome(function), outcome(F.scaled_dot_product_attention))
    assert our_calls


@pytest.mark.parametrize("function", [attention, in_graph])
@pytest.mark.parametrize("name", UNFUSED)
@pytest.mark.parametrize("is_cast", [False, True])
@torch.no_grad()
def test_where_sdpa_has_no_fused_kernel_the_strides_are_still_its_own(name, function, is_cast, our_calls):
    inputs = UNFUSED[name](*(x.float().transpose(1, 2).contiguous().transpose(1, 2) for x in qkv()))
    with torch.autocast("cpu", enabled=is_cast):
        out, expected = (each(*inputs, enable_gqa=True) for each in (function, F.scaled_dot_product_attention))
    torch.testing.assert_close(out, expected, check_stride=True, atol=0.03 if is_cast else 1e-6, rtol=0)
    assert our_calls


@pytest.mark.parametrize("name", UNFUSED)
def test_and_so_are_the_derivatives(name):
    def derivatives(function):
        real, leaves = torch.arange(6) < 4, qkv()
        out = function(*UNFUSED[name](*leaves), as_terms(real[:, None] & real), enable_gqa=True).mul_(2)
        first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), leaves)

    torch.testing.assert_close(derivatives(attention), derivatives(F.scaled_dot_product_attention))


@pytest.mark.parametrize(("padding", "rows", "reaches_us"), [(0, 1, 1), (-900, 1, 1), (-900, 2, 0), (900, 1, 0)])
@torch.no_grad()
def test_a_mask_that_would_leave_most_queries_to_sdpa_is_not_read(padding, rows, reaches_us, our_calls, monkeypatch):
    monkeypatch.setattr(choice, "is_steered", lambda: False)
    monkeypatch.setattr(choice, "_leads_sdpa", lambda dtype: True)
    places, q = torch.arange(1024), torch.randn(rows, 4, 1024, 32)
    mask = (places[:, None] >= places) & (places >= padding if padding >= 0 else places < 1024 + padding)
    attention(q, q, q, torch.where(mask, 0.0, torch.finfo().min).expand(rows, 1, -1, -1))
    assert len(our_calls) == reaches_us


LEFT_TO_SDPA = {
    "a bias": lambda q, k, v: (q, k, v, torch.linspace(0, 1, 36, dtype=q.dtype).view(6, 6)),
    "a mask for each head": lambda q, k, v: (q, k, v, torch.arange(6) <= torch.arange(4).view(4, 1, 1)),
    "a mask that learns": lambda q, k, v: (q, k, v, torch.zeros(6, 6, dtype=q.dtype, requires_grad=True)),
    "a mask of queries": lambda q, k, v: (q, k, v, torch.arange(6)[:, None] < 4),
    "dropout": lambda q, k, v: (q, k, v, None, 0.5),
    "keys that the rows share": lambda q, k, v: (q, k[:1], v[:1]),
    "no keys": lambda q, k, v: (q, k[:, :, :0], v[:, :, :0]),
}


@pytest.mark.parametrize("function", [attention, in_graph])
@pytest.mark.parametrize("name", LEFT_TO_SDPA)
def test_what_our_op_cannot_express_is_that_very_call(name, function, our_calls):
    arguments, outputs = LEFT_TO_SDPA[name](*qkv()), []
    for each in (function, F.scaled_dot_product_attention):
        torch.manual_seed(0)
        outputs.append(each(*arguments, enable_gqa=True))
    assert torch.equal(*outputs)
    assert not our_calls


def test_a_bad_call_raises_sdpas_error():
    q, k, v = qkv()
    for arguments in [
        (q, k, v),
        (q, q.float(), q),
        (q, q, q, torch.ones(6, 6).long()),
        (q, q, q, torch.ones(6, 5) > 0),
    ]:
        with pytest.raises(RuntimeError) as expected:
            F.scaled_dot_product_attention(*arguments)
        with pytest.raises(RuntimeError) as found:
            attention(*arguments)
        assert str(found.value) == str(expected.value)


class Tagged(torch.Tensor):
    pass


def test_a_block_leaves_these_to_sdpa(our_calls):
    block, x = vitops.patch(Block()), torch.randn(2, 9, 32)
    assert type(block(x.as_subclass(Tagged))) is Tagged
    with sdpa_kernel(SDPBackend.MATH):
        (gradient,) = torch.autograd.grad(block(x.requires_grad_()).sum(), x, create_graph=True)
        gradient.square().sum().backward()
    torch.func.vmap(block)(x[None])
    assert not our_calls
    block(x)
    assert our_calls


def test_a_checkpoint_outlasts_a_call_with_a_bias(our_calls, monkeypatch):
    monkeypatch.setattr(choice, "is_steered", lambda: False)
    monkeypatch.setattr(choice, "_leads_sdpa", lambda dtype: True)
    stock, x = Block().double(), torch.randn(1, 400, 32, dtype=torch.float64, requires_grad=True)
    block, bias = vitops.patch(copy.deepcopy(stock)), torch.randn(1, 2, 400, 400, dtype=torch.float64)
    out = checkpoint(block, x, use_reentrant=False)
    assert our_calls
    torch.testing.assert_close(block(x, bias), stock(x, bias))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (out, stock(x))))


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        return 2 * out if function is F.scaled_dot_product_attention else out


def test_a_users_own_mode_or_wrapper_applies_once(monkeypatch):
    stock, x, bias, sdpa = Block(), torch.randn(2, 9, 32), torch.randn(9, 9), F.scaled_dot_product_attention
    block = vitops.patch(copy.deepcopy(stock))
    with Doubling():
        torch.testing.assert_close(block(x), stock(x))
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *args, **kwargs: sdpa(2 * q, *args, **kwargs))
    for mask in (None, bias):
        torch.testing.assert_close(block(x, mask), stock(x, mask))


def test_autocast():
    inputs, mask = qkv(dtype=torch.float32), as_terms(torch.arange(6) < torch.tensor([6, 3]).view(2, 1, 1, 1)).float()
    exact = F.scaled_dot_product_attention(*(x.double() for x in inputs), mask.double(), enable_gqa=True)
    with torch.autocast("cpu"):
        stock, *ours = (
            f(*inputs, mask, enable_gqa=True) for f in (F.scaled_dot_product_attention, attention, in_graph)
        )
    for each in ours:
        assert each.dtype == torch.bfloat16
        assert (each - exact).norm() <= 2 * (stock - exact).norm()


def test_a_small_call_goes_to_sdpa(our_calls, monkeypatch):
    monkeypatch.setattr(choice, "is_steered", lambda: False)
    monkeypatch.setattr(choice, "_leads_sdpa", lambda dtype: True)
    for queries, keys in [(20, 20), (1, 70_000), (600, 600)]:
        attention(*qkv(2, queries, keys), enable_gqa=True)
    assert [call.lengths for call in our_calls] == [[600, 600]]


@pytest.mark.parametrize(
    ("is_slow", "autocast", "reaches_us"), [(False, False, False), (False, True, True), (True, False, True)]
)
def test_fast_float32_products_raise_the_size_that_pays(our_calls, monkeypatch, is_slow, autocast, reaches_us):
    monkeypatch.setattr(choice, "is_steered", lambda: False)
    monkeypatch.setattr(choice, "_leads_sdpa", lambda dtype: True)
    monkeypatch.setattr(choice.products, "is_float32_slow", lambda: is_slow)
    with torch.autocast("cpu", enabled=autocast):
        for tokens in (600, 1100):
            attention(*qkv(2, tokens, tokens, torch.float32), enable_gqa=True)
    assert [call.lengths[0] for call in our_calls] == [600] * reaches_us + [1100]


class Sizes(TorchDispatchMode):
    """It notes the bytes of each new tensor."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        self.sizes += [out.nbytes] if isinstance(out, torch.Tensor) and not op.is_view else []
        return out


def padded_causal_mask(rows, tokens):
    lengths = tokens - 1 - torch.arange(rows).view(-1, 1, 1, 1) % 3
    return (torch.arange(tokens) < lengths) & torch.ones(tokens, tokens, dtype=torch.bool).tril()


def test_training_on_padded_causal_rows_is_linear_in_the_batch():
    def bytes_written(rows):
        inputs, mask = qkv(rows, 16, 16), padded_causal_mask(rows, 16)
        with Sizes() as log:
            attention(*inputs, mask, enable_gqa=True).sum().backward()
        return sum(log.sizes)

    assert bytes_written(64) < 4.5 * bytes_written(16)


@torch.no_grad()
def test_a_large_mask_is_read_in_less_memory_than_it_takes():
    inputs, mask = qkv(2, 1500, 1500, torch.float32), padded_causal_mask(2, 1500)
    with Sizes() as log:
        attention(*inputs, mask, enable_gqa=True)
    assert max(log.sizes) < mask.nbytes / 4
