"""Whole models, tiny and with random weights."""

import pytest
import torch

from vitops.integrations.transformers import miniature

IMAGE, VIDEO, VISION_START, VISION_END = 60, 61, 62, 63


def make_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen2_5_VLConfig(
        vision_config={
            "depth": 2,
            "hidden_size": 48,
            "num_heads": 2,
            "intermediate_size": 40,
            "out_hidden_size": 32,
            "fullatt_block_indexes": [1],
        },
        text_config={
            "vocab_size": 64,
            "hidden_size": 32,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
            "bos_token_id": None,
            "eos_token_id": None,
        },
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )
    model = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
    miniature.randomise(model)
    return model


def make_prompt(photo="astronaut"):
    """A real photo through transformers' own processor, between some text tokens."""
    import skimage.data
    from transformers import Qwen2VLImageProcessorPil

    image = Qwen2VLImageProcessorPil(min_pixels=56**2, max_pixels=200**2)(
        getattr(skimage.data, photo)(), return_tensors="pt"
    )
    ids = torch.tensor([[1, 2, VISION_START, *[IMAGE] * (len(image["pixel_values"]) // 4), VISION_END, 3, 4, 5]])
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == IMAGE).int(),
        **image,
    }


def generate(model, prompt):
    return model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, -12:].tolist()


def _tiny_docling():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"patch_size": 16, "image_size": 512},
        text_config=sizes | {"model_type": "llama", "vocab_size": 64, "pad_token_id": 0},
        scale_factor=4,
        pad_token_id=0,
    )
    return _randomised(transformers.Idefics3Model(config))


def _tiny_dinov2():
    import transformers

    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, mlp_ratio=1)
    return _randomised(transformers.Dinov2Model(config))


def _randomised(model):
    miniature.randomise(model)
    return model.eval()


# Each takes the inputs of the checkpoint that it stands for.
TINY_CHECKPOINTS = {"ibm-granite/granite-docling-258M": _tiny_docling, "facebook/dinov2-small": _tiny_dinov2}
