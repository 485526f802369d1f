"""Real pictures for the int8 measurements. They ship inside scikit-image, whose documentation credits each."""

import numpy as np
import skimage.data
import torch
from PIL import Image

DOCLING = "ibm-granite/granite-docling-258M"
PROMPT = "Convert this page to docling."
# What an error budget is fitted on, and what errors are then measured on.
SAMPLES = ("chelsea", "text", "camera", "rocket")
OTHERS = ("page", "astronaut", "coffee", "coins", "brick", "immunohistochemistry")


def as_pixels(names, side, mean=(0.5, 0.5, 0.5), deviation=(0.5, 0.5, 0.5)):
    images = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB").resize((side, side)) for name in names]
    values = torch.from_numpy(np.stack(images)) / 255
    return ((values - torch.tensor(mean)) / torch.tensor(deviation)).permute(0, 3, 1, 2).contiguous()
