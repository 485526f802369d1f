"""The demo's model, and its processor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitops.cli.demo.photos import Photo
from vitops.cli.errors import UsageError, first_line
from vitops.cli.towers import FULL_DEPTH, random_tower

_RANDOM_DEPTH = 2
# These read a page aloud. The others are too large for that on a CPU, and their towers are timed alone.
_READERS = ("Idefics3ForConditionalGeneration",)


@dataclass(frozen=True)
class Subject:
    model: Any  # the tower alone, unless it reads
    processor: Any
    description: str
    reads: bool = False


@dataclass(frozen=True)
class Patches:
    photo: Photo
    pixels: Tensor
    keywords: dict[str, Tensor]  # the tower's other inputs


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

    from vitops.integrations.transformers.families import find_towers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # The named class also covers a tower saved alone. Some checkpoints name one that no longer exists.
        model_class = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForMultimodalLM)
        model, report = model_class.from_pretrained(name, output_loading_info=True)
        reads = type(model).__name__ in _READERS
        processor_class = transformers.AutoProcessor if reads else AutoImageProcessor
        processor = processor_class.from_pretrained(name, backend="pil", trust_remote_code=False)
    except Exception as error:  # the hub, JSON, safetensors and each config class have errors of their own
        raise UsageError(f"cannot load the model {name}: {first_line(error)}") from error
    towers = find_towers(model)
    if not towers:
        raise UsageError(f"the model {name} is a {type(model).__name__}, which holds no tower that vitops knows")
    used = model if reads else towers[0].module
    prefix = next(path for path, module in model.named_modules() if module is used)
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(prefix)):
        whose = "its" if reads else "its tower's"
        raise UsageError(f"the model {name} lacks {len(missing)} of {whose} weights, such as {missing[0]}")
    for parameter in used.parameters():  # not the buffers: that would round stock's rotary frequencies
        parameter.data = parameter.data.to(dtype)
    return Subject(used.to(device), processor, f"{type(used).__name__} from {name}", reads)


def cut_into_patches(photo: Photo, subject: Subject) -> Patches:
    from vitops.integrations.transformers.families import find_towers

    try:
        features = subject.processor(images=photo.image, return_tensors="pt")
    except ValueError as error:
        raise UsageError(f"cannot use the image {photo.name}: {first_line(error)}") from error
    pixels, keywords = find_towers(subject.model)[0].family.layout.from_processor(subject.model, features)
    pixels = pixels.to(next(subject.model.parameters()))
    return Patches(photo, pixels, {name: x.to(pixels.device) for name, x in keywords.items()})
