"""A small copy of any model in transformers, from its default config, and inputs that it takes."""

import inspect
import re
from contextlib import suppress

import torch

from vitops.integrations.transformers import miniature

MAX_WEIGHTS = 60_000_000
_DEPTH = re.compile(r"(\w+_)?(layers?|depth|num_blocks)")
_WIDTH = re.compile(r"(\w+_)?(hidden_size|embed_dim|d_model|hidden_dim|n_embd)|dim")
_HEADS = re.compile(r"(\w+_)?(heads|n_head)")
_FOLLOW_FROM_THE_DEPTH = ("per_layer_config", "stage_names", "out_features", "out_indices", "layers_block_type")
_SIZES = {"vocab_size": 128, "head_dim": 16, "d_kv": 16, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
_SIZES |= dict.fromkeys(("intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim", "d_ff", "mlp_dim"), 48)
_SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
_SIZES |= {"n_group": 1, "topk_group": 1}


def _shrunk(fields, is_narrow):
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("config") and "model_type" in value:
            value = _shrunk(value, is_narrow)
        elif name.endswith("layer_types") or name in _FOLLOW_FROM_THE_DEPTH:
            continue
        elif type(value) is int and _DEPTH.fullmatch(name) and "extract" not in name:
            value = min(value, 2)
        elif name == "depths" and isinstance(value, list | tuple):
            value = [min(each, 2) for each in value]
        elif type(value) is int and is_narrow:
            if name.endswith("token_id"):
                value = min(value, 3)
            elif name == "image_size" and type(fields.get("patch_size")) is int and "depths" not in fields:
                value = 4 * fields["patch_size"]
            else:
                value = 32 if _WIDTH.fullmatch(name) else 2 if _HEADS.fullmatch(name) else _SIZES.get(name, value)
        small[name] = value
    return small


def small_model(kind, *, is_narrow=True, attn_implementation=None, **changes):
    """It has two layers. If it is not narrow, it keeps its widths, which some models tie to one another."""
    config_class = kind.config_class
    config = config_class(**_shrunk(config_class().to_dict(), is_narrow) | changes)
    with torch.device("meta"):
        weights = sum(each.numel() for each in kind._from_config(config).parameters())
    if weights > MAX_WEIGHTS:
        raise MemoryError(f"{weights} weights")
    model = kind._from_config(config, attn_implementation=attn_implementation).float().eval()
    miniature.randomise(model)
    if getattr(config, "normalization_type", None) == "no_norm":  # Its values would grow until rounding decides.
        for each in model.parameters():
            each.data *= 0.5
    return model


def _guesses(model):
    config, names = model.config, inspect.signature(model.forward).parameters
    configs = [config, *(getattr(config, name, None) for name in ("vision_config", "audio_config", "backbone_config"))]

    def setting(*names, default):
        found = [getattr(each, name, None) for name in names for each in configs]
        return next((each for each in found if each), default)

    generator = torch.Generator().manual_seed(0)
    side, channels = setting("image_size", default=64), setting("num_channels", default=3)
    sides = [side, side] if isinstance(side, int) else list(side)[-2:]
    frames = setting("num_frames", default=2)
    bins, width = setting("num_mel_bins", "input_feat_per_channel", "feature_size", default=80), 32
    shapes = {
        "pixel_values": [(channels, *sides), (frames, channels, *sides)] if max(sides) <= 512 else [(channels, 64, 64)],
        "pixel_values_videos": [(frames, channels, *sides)],
        "input_features": [(bins, 2 * setting("max_source_positions", default=40)), (80, bins), (40, 160)],
        "input_values": [(4000,), (1, 4000), (setting("max_length", default=64), bins)],
        "inputs_embeds": [(20, width)],
    }
    ids = torch.arange(40).view(2, 20) * 7 % 23 + 4
    text = {"input_ids": ids, "attention_mask": (torch.arange(20) < torch.tensor([[20], [11]])).long()}
    text = {name: x for name, x in text.items() if name in names} if "input_ids" in names else {}
    decoder = {"decoder_input_ids": ids[:, :7]} if "decoder_input_ids" in names else {}
    media = [{name: torch.randn(2, *x, generator=generator)} for name in shapes if name in names for x in shapes[name]]
    return [*(each | text | decoder for each in media), *media, *([text | decoder] if text else [])]


def tensors_in(outputs):
    if isinstance(outputs, torch.Tensor):
        return [outputs]
    values = outputs.values() if isinstance(outputs, dict) else outputs if isinstance(outputs, list | tuple) else ()
    return [x for each in values for x in tensors_in(each)]


def outputs_of(model, inputs):
    torch.manual_seed(0)  # Some models mask their input at random.
    return tensors_in(model(**{name: x.clone() if torch.is_tensor(x) else x for name, x in inputs.items()}))


def model_and_inputs(kind):
    """A small model and inputs on which it runs. Either is None if there is none."""
    model = None
    for is_narrow in (True, False):
        with suppress(Exception):
            model = small_model(kind, is_narrow=is_narrow)
            for inputs in _guesses(model):
                with suppress(Exception):
                    if (outputs := outputs_of(model, inputs)) and not any(x.isnan().any() for x in outputs):
                        return model, inputs
    return model, None
