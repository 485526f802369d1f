"""The model families that `patch` knows: one row each, over a layout and a kind of attention."""

from dataclasses import dataclass, replace

from torch import nn

from vitops._internals.torch import inside_checkpoint_wrapper
from vitops.integrations.transformers.layouts import looping_grids, other_grids, padded, sized
from vitops.integrations.transformers.layouts.grid import Grid
from vitops.integrations.transformers.layouts.layout import Layout
from vitops.integrations.transformers.layouts.tiles import Tiles
from vitops.integrations.transformers.parts.attention import Attention, Rotating

_GRID, _WINDOWED = Grid(), Grid(windows=True)
_INTERPOLATED, _RESAMPLED = Grid(position_table=""), Grid(resampler="embeddings")

_QKV, _NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")
_PACKED, _NORMED = Attention(rotating=Rotating()), Attention(rotating=Rotating(norms=_NORMS))
_SPLIT = Attention(rotating=Rotating(_QKV))
_UNROTATED = Attention("self_attn", returns_weights=True)
_SIGLIP = replace(_UNROTATED, rotating=Rotating(_QKV, "out_proj"))
_NO_WEIGHTS = Attention("self_attn")
_BATCHED = Attention("attention", returns_weights=True, is_batched=True)
_MASKED_SIGLIP = replace(_BATCHED, name="self_attn", passes_keywords=False)

_SIGLIP_NORMED = replace(_UNROTATED, rotating=Rotating(_QKV, "out_proj", _NORMS))
_INTERLEAVED = replace(_UNROTATED, rotating=Rotating(_QKV, "out_proj", interleaved=True))
_PIXTRAL, _RADIO = replace(_BATCHED, offsets="cu_seq_lens_q"), replace(_BATCHED, offsets="cu_seqlens")

_RASTER = Grid(position_table="embeddings", raster=True, patch_dim=1)
_STRIP, _SHUFFLED = sized.Strip(carriers=("embeddings",)), other_grids.ShuffledWindows()
_POOLED = other_grids.PooledClips(("patch_embed", "patch_embed.pos_emb"))
_FRAMED = other_grids.StockGrid(
    ("cls_embeddings",), "it adds and removes a class token for each frame, in Python loops"
)
_NEWLINES = other_grids.StockGrid((), "its merger adds a token to each row of each image, in a Python loop")
_CROPPED = sized.Cropped((), "it crops each image to a size of its own, in a Python loop")
_RESIZED = sized.PackedOrWhole((), "it resizes its position table for each image, in a Python loop")
_ENCODER = "encoder.layers"


@dataclass(frozen=True)
class Family:
    name: str  # its folder in transformers.models.
    tower: str  # the name of its class
    layout: Layout = _GRID
    attention: Attention = _PACKED
    blocks: str = "blocks"
    all_blocks_attend: bool = True


FAMILIES = (
    Family("qwen2_vl", "Qwen2VisionTransformerPretrainedModel"),
    Family("ernie4_5_vl_moe", "Ernie4_5_VLMoeVisionTransformerPretrainedModel"),
    Family("glm_ocr", "GlmOcrVisionModel", _GRID, _NORMED),
    Family("glm5_next", "Glm5NextVisionModel", _GRID, _NORMED),
    Family("dots3_note", "Dots3NoteVisionModel", _GRID, _NORMED),
    Family("minimax_m3_vl", "MiniMaxM3VLVisionModel", Grid(clips=True), _SIGLIP, "layers"),
    Family("qwen3_vl", "Qwen3VLVisionModel", _INTERPOLATED),
    Family("qwen3_vl_moe", "Qwen3VLMoeVisionModel", _INTERPOLATED),
    Family("qwen3_omni_moe", "Qwen3OmniMoeVisionEncoder", _INTERPOLATED),
    Family("qwen3_5", "Qwen3_5VisionModel", _INTERPOLATED),
    Family("qwen3_5_moe", "Qwen3_5MoeVisionModel", _INTERPOLATED),
    Family("qwen4", "Qwen4VisionModel", _INTERPOLATED),
    Family("qwen4_exp", "Qwen4ExpVisionModel", _INTERPOLATED),
    Family("qwen4_moe", "Qwen4MoeVisionModel", _INTERPOLATED),
    Family("cohere_compass", "CohereCompassVisionModel", _INTERPOLATED),
    Family("paddleocr_vl", "PaddleOCRVisionTransformer", _RASTER, _SIGLIP, _ENCODER),
    Family("glm4v", "Glm4vVisionModel", _RESAMPLED),
    Family("glm4v_moe", "Glm4vMoeVisionModel", _RESAMPLED),
    Family("glm_image", "GlmImageVisionModel", _RESAMPLED, Attention()),
    Family("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel", _WINDOWED),
    Family("qwen2_5_omni", "Qwen2_5OmniVisionEncoder", _WINDOWED, Attention(rotating=Rotating(("q", "k", "v")))),
    Family("exaone4_5", "Exaone4_5_VisionModel", _WINDOWED),
    Family("ovis2_5", "Ovis2_5VisionModel", Grid(windows=True, position_table="embeddings"), _SIGLIP, "layers"),
    Family("idefics3", "Idefics3VisionTransformer", Tiles(), _MASKED_SIGLIP, _ENCODER),
    Family("smolvlm", "SmolVLMVisionTransformer", Tiles(), _MASKED_SIGLIP, _ENCODER),
    Family("siglip2", "Siglip2VisionModel", padded.Shaped(), _MASKED_SIGLIP, _ENCODER),
    Family("gemma4", "Gemma4VisionModel", padded.Positioned(), replace(_BATCHED, name="self_attn"), _ENCODER),
    Family("kimi_k25", "Kimi_K25VisionModel", _POOLED, _SPLIT, "layers"),
    Family("muse_glimmer", "MuseGlimmerVisionModel", _SHUFFLED, _SPLIT, "layers"),
    Family("muse_spark", "MuseSparkVisionModel", _SHUFFLED, _SPLIT, "layers"),
    Family("inkling2", "Inkling2VisionModel", other_grids.ClassTokens(("embeddings",)), _INTERLEAVED, "layers"),
    Family("cosmos3_edge", "Cosmos3EdgeVisionModel", looping_grids.Antialiased(), _NO_WEIGHTS, _ENCODER),
    Family("lfm3_vl", "Lfm3VlVisionModel", looping_grids.Convolved(), _SIGLIP_NORMED, "layers", False),
    Family("video_llama_3", "VideoLlama3VisionModel", looping_grids.MergedApart(), _SIGLIP, _ENCODER),
    Family("minicpm_ocr", "MiniCPMOcrVisionModel", _STRIP, _UNROTATED, _ENCODER),
    Family("minicpmv4_6", "MiniCPMV4_6VisionModel", _STRIP, _UNROTATED, _ENCODER),
    Family("minicpmv4_7", "MiniCPMV4_7VisionModel", _STRIP, _UNROTATED, _ENCODER),
    Family("llava_onevision1_5", "LlavaOnevision15VisionModel", _FRAMED),
    Family("hunyuan_vl", "HunYuanVLVisionTransformer", replace(_NEWLINES, takes_video=False), _UNROTATED, "layers"),
    Family("hy_v4_vl", "HYV4VLVisionModel", _NEWLINES, _UNROTATED, "layers"),
    Family("pixtral", "PixtralVisionModel", _CROPPED, _PIXTRAL, "transformer.layers"),
    Family("radio", "RadioModel", _RESIZED, _RADIO, "encoder.layer"),
)

_BY_CLASS = {(f"transformers.models.{row.name}.modeling_{row.name}", row.tower): row for row in FAMILIES}


@dataclass(frozen=True, eq=False)
class Tower:
    module: nn.Module
    family: Family
    stock_class: type[nn.Module]  # FSDP and others put a subclass in its place.

    def blocks(self) -> list[nn.Module]:
        return [inside_checkpoint_wrapper(each) for each in self.module.get_submodule(self.family.blocks).children()]

    def attention_blocks(self) -> list[nn.Module]:
        family = self.family
        return [each for each in self.blocks() if family.all_blocks_attend or hasattr(each, family.attention.name)]


def find_towers(model: nn.Module) -> list[Tower]:
    return [
        Tower(module, family, base)
        for module in model.modules()
        for base in type(module).__mro__
        if (family := _BY_CLASS.get((base.__module__, base.__name__)))
    ]
