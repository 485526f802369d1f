"""The demo's tower, and its image processor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitops.cli.demo.photos import Photo
from vitops.cli.errors import UsageError, first_line
from vitops.cli.towers import FULL_DEPTH, random_tower
from vitops.integrations.transformers.families import find_towers

_RANDOM_DEPTH = 2


@dataclass(frozen=True)
class Subject:
    tower: Any
    processor: Any
    description: str


@dataclass(frozen=True)
class Patches:
    name: str
    size: tuple[int, int]  # width and height of the photo
    pixels: Tensor
    grid_thw: Tensor


def random_subject(dtype: torch.dtype, device: torch.device) -> Subject:
    from transformers import Qwen2VLImageProcessorPil

    description = (
        f"Qwen2.5-VL-3B's widths with RANDOM weights, and {_RANDOM_DEPTH} of its {FULL_DEPTH} layers to keep this "
        "short: one with windows, one with full attention. --model loads a real checkpoint."
    )
    return Subject(random_tower(_RANDOM_DEPTH, dtype, device), Qwen2VLImageProcessorPil(), description)


def load_subject(name: str, dtype: torch.dtype, device: torch.device) -> Subject:
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # The named class also covers a tower saved alone. Some checkpoints name one that no longer exists.
        model_class = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForMultimodalLM)
        model, report = model_class.from_pretrained(name, output_loading_info=True)
        processor = AutoImageProcessor.from_pretrained(name, backend="pil", trust_remote_code=False)
    except Exception as error:  # the hub, JSON, safetensors and each config class have errors of their own
        raise UsageError(f"cannot load the model {name}: {first_line(error)}") from error
    towers = find_towers(model)
    if not towers:
        raise UsageError(f"the model {name} is a {type(model).__name__}, which holds no tower that vitops knows")
    tower = towers[0].module
    prefix = next(path for path, module in model.named_modules() if module is tower)
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(prefix)):
        raise UsageError(f"the model {name} lacks {len(missing)} of its tower's weights, such as {missing[0]}")
    for parameter in tower.parameters():  # not the buffers: that would round stock's rotary frequencies
        parameter.data = parameter.data.to(dtype)
    return Subject(tower.to(device), processor, f"{type(tower).__name__} from {name}")


def cut_into_patches(photo: Photo, subject: Subject) -> Patches:
    try:
        features = subject.processor(images=photo.image, return_tensors="pt")
    except ValueError as error:
        raise UsageError(f"cannot use the image {photo.name}: {first_line(error)}") from error
    pixels = features["pixel_values"].to(next(subject.tower.parameters()))
    if find_towers(subject.tower)[0].family.patch_dim:
        pixels = pixels.unsqueeze(0)
    return Patches(photo.name, photo.size, pixels, features["image_grid_thw"].to(pixels.device))
