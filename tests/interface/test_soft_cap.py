"""Models that cap their scores, by name and by `attention_only`, against their own eager attention."""

import copy

import pytest
import torch

import vitops
from tests.interface.test_models import DECODER, IDS, PADDINGS, WAYS, build, packed, states_and_gradients
from tests.support.towers import assert_near, one_warning
from vitops.integrations.attention import capped, choice
from vitops.integrations.notices import Notices
from vitops.integrations.transformers.interface import naming
from vitops.integrations.transformers.interface.call import attend
from vitops.integrations.transformers.interface.stock import Stock
from vitops.testing import _oracle as oracle

CAP = 0.25  # This is low enough to change every answer.
GEMMA = DECODER | {"head_dim": 8, "attn_logit_softcapping": CAP, "sliding_window": 5, "query_pre_attn_scalar": 64}


def gemma(name="gemma2", head="AutoModel", **changes):
    return build(name, head, **{"attn_implementation": "eager", **GEMMA, **changes})


@pytest.fixture(params=["eager", "sdpa"])
def masks(request, monkeypatch):
    """By name, Gemma 2 gets SDPA's masks in transformers 5.17, and eager's in 5.27."""
    monkeypatch.setattr(naming, "_supports_sdpa", lambda kind: request.param == "sdpa")


def by_name(stock):
    return WAYS["by name"](copy.deepcopy(stock))


def assert_capped(calls, count):
    assert [call.softcap for call in calls] == [CAP] * count


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", ["gemma2", "vaultgemma"])
def test_by_name(name, padding, masks, our_calls):
    stock, inputs = gemma(name), {"input_ids": IDS, "attention_mask": PADDINGS[padding]}
    assert_near(states_and_gradients(by_name(stock), **inputs), states_and_gradients(stock, **inputs))
    assert_capped(our_calls, 2)
    assert [call.window for call in our_calls] == [(4, 0), (-1, 0)]


@pytest.mark.parametrize("padding", PADDINGS)
def test_attention_only_over_eager(padding, our_calls):
    stock, inputs = gemma(), {"input_ids": IDS, "attention_mask": PADDINGS[padding]}
    model = WAYS["attention only"](copy.deepcopy(stock))
    assert_near(states_and_gradients(model, **inputs), states_and_gradients(stock, **inputs))
    assert_capped(our_calls, 2)


@pytest.mark.parametrize("padding", ["none", "right"])
def test_an_encoder_and_cross_attention(padding, masks, our_calls):
    stock = build("t5gemma", encoder=GEMMA, decoder=GEMMA, vocab_size=64, attn_implementation="eager")
    model = build("t5gemma", encoder=GEMMA, decoder=GEMMA, vocab_size=64, attn_implementation="vitops")
    model.load_state_dict(stock.state_dict())
    inputs = {"input_ids": IDS, "attention_mask": PADDINGS[padding], "decoder_input_ids": IDS[:, :13]}
    assert_near(states_and_gradients(model, **inputs), states_and_gradients(stock, **inputs))
    assert_capped(our_calls, 6)


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("window", [5, 64])
@torch.no_grad()
def test_packed_offsets(window, has_kernel, masks, our_calls, monkeypatch):
    """On a device with no fused kernel, segments with no cap go to SDPA."""
    monkeypatch.setattr(choice, "has_fused_kernel", lambda x, but=None: has_kernel)
    stock = gemma(sliding_window=window)
    expected = torch.cat([stock(part)[0] for part in IDS[:1].split([12, 8], dim=1)], dim=1)
    for use_cache in (False, True)[: 1 + (window > 20)]:  # With a cache, the model builds no mask of the segments.
        our_calls.clear()
        assert_near(by_name(stock)(IDS[:1], **packed(12, 8) | {"use_cache": use_cache})[0], expected)
        assert_capped(our_calls, 2)
        assert [call.lengths for call in our_calls] == [[12, 8]] * 2


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_generate(padding, cache, masks, our_calls):
    stock = gemma(head="AutoModelForCausalLM")
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": PADDINGS[padding], "cache_implementation": cache}
    assert_near(*(each.generate(IDS, **options).logits for each in (by_name(stock), stock)))
    assert_capped(our_calls, 8)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_graph(dynamic, our_calls):
    torch._dynamo.reset()
    stock = gemma()
    compiled = torch.compile(by_name(stock), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for padding in PADDINGS.values():
        our_calls.clear()
        inputs = {"input_ids": IDS, "attention_mask": padding, "use_cache": False}
        assert_near(states_and_gradients(compiled, **inputs), states_and_gradients(stock, **inputs))
        assert_capped(our_calls, 4)  # The backward pass repeats them.


@pytest.mark.parametrize("is_a_pattern", [True, False])
def test_the_graphs_op(is_a_pattern, our_calls):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 9, heads, 8, dtype=torch.float64).transpose(1, 2) for heads in (4, 2, 2))
    mask = torch.full((2, 1, 9, 9), -torch.inf).triu(1) if is_a_pattern else torch.randn(2, 1, 9, 9)
    scores = q @ k.repeat_interleave(2, 1).mT / 8**0.5
    expected = (CAP * (scores / CAP).tanh() + mask).softmax(3) @ v.repeat_interleave(2, 1)
    torch.testing.assert_close(capped.in_graph(q, k, v, mask, None, CAP), expected.transpose(1, 2))
    assert_capped(our_calls, is_a_pattern)
    arguments = *(x.requires_grad_() for x in (q, k, v)), mask, False, None, CAP
    torch.library.opcheck(
        torch.ops.vitops.masked_attention.default, arguments, test_utils=("test_schema", "test_faketensor")
    )


@torch.no_grad()
def test_a_small_call_stays_eager_and_no_rule_of_sdpas_keeps_a_large_one(masks, our_calls, monkeypatch):
    monkeypatch.setattr(choice, "is_steered", lambda: False)
    monkeypatch.setattr(choice, "_leads_sdpa", lambda dtype: False)
    monkeypatch.setattr(choice, "_has_cpu_kernel", lambda dtype: True)
    stock = gemma()
    for ids in (IDS, IDS[:1].repeat(1, 40)):
        assert_near(by_name(stock)(ids)[0], stock(ids)[0])
    assert [call.lengths for call in our_calls] == [[800]] * 2


@torch.no_grad()
def test_autocast(our_calls):
    stock = gemma()
    with torch.autocast("cpu"):
        assert_near(*(each(IDS, PADDINGS["left"])[0] for each in (by_name(stock), stock)), 0.05)
    assert_capped(our_calls, 2)


@pytest.mark.parametrize("is_packed", [False, True])
def test_attention_only_over_a_flash_kernel(is_packed, our_calls):
    torch.manual_seed(0)
    model, (q, k, v) = gemma(), torch.randn(3, 20, 4, 8, dtype=torch.float64)
    lengths, offsets = ((12, 8), {"cu_seq_lens_q": torch.tensor([0, 12, 20])}) if is_packed else ((20,), {})
    stock, qkv = Stock("flash_attention_2", Notices(), True, model.config), [x.transpose(0, 1)[None] for x in (q, k, v)]
    out, _ = attend(stock, model.layers[1].self_attn, qkv, None, {"softcap": CAP, **offsets})
    torch.testing.assert_close(out[0], oracle.attention(q, k, v, lengths, lengths, None, True, softcap=CAP)[0])


def outcome(model, **options):
    try:
        return model(IDS, **options)[0]
    except ValueError as error:
        return str(error)


@torch.no_grad()
def test_attention_only_over_sdpa_does_as_sdpa_does(our_calls):
    """SDPA's function ignores the cap in transformers 5.17, and raises in 5.27."""
    stock = build("gemma3_text", **GEMMA, attn_implementation="sdpa")
    with one_warning("it was given softcap"):
        found = outcome(vitops.patch(copy.deepcopy(stock), attention_only=True), softcap=CAP)
    expected = outcome(stock, softcap=CAP)
    assert found == expected if isinstance(expected, str) else torch.equal(found, expected)
    assert not our_calls


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("name", "softcap"), [("llama", CAP), ("gemma3_text", -CAP), ("gemma3_text", torch.tensor(CAP))]
)
@torch.no_grad()
def test_a_cap_that_eager_ignores_or_that_our_op_does_not_take(name, softcap, way, our_calls):
    stock = build(name, **DECODER, head_dim=8, attn_implementation="eager")
    with one_warning("it was given softcap"):
        assert_near(WAYS[way](copy.deepcopy(stock))(IDS, softcap=softcap)[0], stock(IDS, softcap=softcap)[0])
    assert not our_calls
