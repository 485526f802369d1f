"""Trained encoders on real inputs, against stock."""

import copy

import pytest
import torch

import vitops
from tests.support.towers import assert_near

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def photos(side):
    """A cat and a cup of coffee, scaled to run from -1 to 1."""
    import skimage.data

    images = [
        torch.from_numpy(each()).permute(2, 0, 1)[None] / 127.5 - 1 for each in (skimage.data.cat, skimage.data.coffee)
    ]
    return torch.cat([torch.nn.functional.interpolate(x, (side, side), mode="area") for x in images])


def by_name(model):
    vitops.register_attention()
    model.set_attn_implementation("vitops")
    return model


@pytest.mark.parametrize("change", [vitops.compile, by_name])
def test_dinov2(change, our_calls):
    from transformers import AutoModel

    stock = AutoModel.from_pretrained("facebook/dinov2-small")
    model = change(copy.deepcopy(stock))
    for pixels in (photos(224), photos(518)[:1]):
        assert_near(model(pixels), stock(pixels), 1e-4)
    assert len(our_calls) == 24
    assert vitops.explain(model, pixels).backend == "cpu"


def vit_base():
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")


def timm_vit():
    return (
        pytest.importorskip("timm").create_model("vit_small_patch16_224.augreg_in21k_ft_in1k", pretrained=True).eval()
    )


@pytest.mark.parametrize("load", [vit_base, timm_vit])
def test_a_classifier_gives_stocks_labels(load, our_calls):
    stock, pixels = load(), photos(224)
    model = vitops.compile(copy.deepcopy(stock), fullgraph=True)
    ours, expected = (getattr(out := each(pixels), "logits", out) for each in (model, stock))
    assert_near(ours, expected, 1e-4)
    cat, coffee = ours.argmax(1).tolist()
    assert [cat, coffee] == expected.argmax(1).tolist()
    assert cat in range(281, 286)  # These are ImageNet's domestic cats.
    assert coffee in (967, 968)  # These are espresso and cup.
    assert len(our_calls) == 12
    assert vitops.explain(model, pixels).backend == "cpu"


@pytest.mark.parametrize("change", [vitops.compile, by_name])
def test_a_padded_batch_through_minilm(change, our_calls):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["The harbour opens at seven. " * count for count in (1, 30, 12, 5)]
    stock, inputs = (
        AutoModel.from_pretrained(name),
        AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"),
    )
    assert_near(change(copy.deepcopy(stock))(**inputs), stock(**inputs), 1e-4)
    assert [call.lengths_k for call in our_calls] == [inputs["attention_mask"].sum(1).tolist()] * 6


@pytest.mark.parametrize("load", [vit_base, timm_vit])
def test_a_classifier_keeps_its_labels_in_int8(load):
    stock, pixels = load(), photos(224)
    model = vitops.compile(vitops.quantize(copy.deepcopy(stock)), fullgraph=True)
    ours, expected = (getattr(out := each(pixels), "logits", out) for each in (model, stock))
    assert 1e-3 < (ours - expected).norm() / expected.norm() < 0.05
    assert ours.argmax(1).tolist() == expected.argmax(1).tolist()
