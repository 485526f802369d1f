"""Tiny encoders that have no row, with random weights, and their inputs at any batch and size."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.packs import DEVICE
from vitops.integrations.transformers import miniature

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
IMAGE = SIZES | {"image_size": 16, "patch_size": 4}
TEXT = SIZES | {"vocab_size": 64}


class Block(nn.Module):
    """As a user would write it: the call of SDPA is in the block itself."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.mlp = nn.LayerNorm(32), nn.Linear(32, 96), nn.Sequential(nn.Linear(32, 32), nn.GELU())

    def forward(self, x, mask=None):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(64, 32), nn.ModuleList([Block() for _ in range(3)])

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x, attention_mask.bool()[:, None, None])
        return x


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def images(batch, size):
    return {"pixel_values": noise(batch, 3, 4 * size, 4 * size)}


def resized_images(batch, size):
    return images(batch, size) | {"interpolate_pos_encoding": True}


def texts(batch, size):
    """Each row after the first is padded."""
    ids = torch.arange(batch * 4 * size, device=DEVICE).view(batch, -1) * 7 % 60 + 2
    lengths = 4 * size - torch.arange(batch, device=DEVICE)[:, None] % (4 * size)
    return {"input_ids": ids, "attention_mask": (torch.arange(4 * size, device=DEVICE) < lengths).long()}


def from_transformers(name, fields, part=None):
    def build(**options):
        transformers = pytest.importorskip("transformers")
        kind = getattr(transformers, name)
        model = kind._from_config(kind.config_class(**fields), **options)
        return model.get_submodule(part) if part else model

    return build


def from_timm(name, **fields):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=5, **fields)


class Encoder(NamedTuple):
    build: Callable
    inputs: Callable  # It takes a batch and a size. Some encoders have one size only.


WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "encoder_layers": 3, "decoder_layers": 1}
WHISPER |= {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
LLAMA4 = IMAGE | {"intermediate_size": 128, "projector_input_dim": 8, "projector_output_dim": 8}
ENCODERS = {
    "clip": Encoder(from_transformers("CLIPVisionModel", IMAGE), resized_images),
    "siglip": Encoder(from_transformers("SiglipVisionModel", IMAGE), resized_images),
    "vit": Encoder(from_transformers("ViTModel", IMAGE), resized_images),
    "dinov2": Encoder(from_transformers("Dinov2Model", IMAGE), images),
    "dinov3": Encoder(from_transformers("DINOv3ViTModel", IMAGE | {"pos_embed_rescale": None}), images),
    "internvl": Encoder(from_transformers("InternVLVisionModel", IMAGE), images),
    "llama4": Encoder(from_transformers("Llama4VisionModel", LLAMA4), lambda batch, _: images(batch, 4)),
    "whisper": Encoder(
        from_transformers("WhisperModel", WHISPER, "encoder"), lambda batch, _: {"input_features": noise(batch, 8, 40)}
    ),
    "bert": Encoder(from_transformers("BertModel", TEXT), texts),
    "timm": Encoder(
        from_timm("vit_tiny_patch16_224", embed_dim=24, depth=3, patch_size=4, img_size=16, dynamic_img_size=True),
        lambda batch, size: {"x": images(batch, size)["pixel_values"]},
    ),
    "handwritten": Encoder(Handwritten, texts),
}


def make_encoder(name, **options):
    model = ENCODERS[name].build(**options).eval()
    miniature.randomise(model)
    return model.to(DEVICE)


def inputs_for(name, batch=2, size=4):
    return ENCODERS[name].inputs(batch, size)


def features(model, inputs, **options):
    outputs = model(**inputs, **options)
    return {"output": outputs} if isinstance(outputs, torch.Tensor) else dict(outputs)


def features_and_gradients(model, inputs, **options):
    """The same dropout is drawn for every model."""
    torch.manual_seed(0)
    model.zero_grad()
    outputs = features(model, inputs, **options)
    sum(x.float().sin().sum() for x in outputs.values() if isinstance(x, torch.Tensor)).backward()
    return outputs, torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
