"""Trained encoders under `attn_implementation="vitops"`, against SDPA."""

import pytest
import torch

import vitops
from tests.support.towers import assert_near

pytestmark = pytest.mark.slow


def assert_matches_sdpa(name, **inputs):
    from transformers import AutoModel

    vitops.register_attention()
    ours, stock = (AutoModel.from_pretrained(name, attn_implementation=each) for each in ("vitops", "sdpa"))
    with torch.no_grad(), torch.profiler.profile() as profile:
        assert_near(ours(**inputs), stock(**inputs), 1e-4)
    calls = sum(each.name == "vitops::varlen_attention" for each in profile.events())
    assert calls >= ours.config.num_hidden_layers


def test_dinov2():
    import skimage.data

    photo = torch.from_numpy(skimage.data.astronaut())[:448, :448].permute(2, 0, 1)[None]
    assert_matches_sdpa("facebook/dinov2-small", pixel_values=photo / 64 - 2)


def test_a_padded_batch_through_minilm():
    from transformers import AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["The harbour opens at seven. " * count for count in (1, 30, 12, 5)]
    assert_matches_sdpa(name, **AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))
