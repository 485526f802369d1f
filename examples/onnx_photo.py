"""Run a photo through a Qwen2.5-VL tower that `vitops.export_onnx` saved. It needs no torch, transformers or vitops.

pip install onnxruntime pillow
python onnx_photo.py tower.onnx photo.jpg features.npy
"""

import argparse

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

# As in the checkpoint's preprocessor_config.json.
PATCH, MERGE, FRAMES, MAX_PIXELS = 14, 2, 2, 1280 * 28 * 28
MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def patches_of(photo: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """The tower's pixels and grid."""
    side, shrink = PATCH * MERGE, min((MAX_PIXELS / (photo.width * photo.height)) ** 0.5, 1)
    columns, rows = (max(int(size * shrink / side) if shrink < 1 else round(size / side), 1) for size in photo.size)
    resized = photo.resize((columns * side, rows * side), Image.Resampling.BICUBIC)
    values = (np.asarray(resized) / 255 - MEAN) / DEVIATION
    # Merged token by merged token, then patch by patch; in a patch, by channel, frame, row and column.
    values = values.reshape(rows, MERGE, PATCH, columns, MERGE, PATCH, 3, 1).transpose(0, 3, 1, 4, 6, 7, 2, 5)
    pixels = values.repeat(FRAMES, axis=5).reshape(rows * columns * MERGE**2, -1)
    return pixels.astype(np.float32), np.array([[1, rows * MERGE, columns * MERGE]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("tower", "photo", "features"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    pixels, grid = patches_of(ImageOps.exif_transpose(Image.open(arguments.photo)).convert("RGB"))
    session = onnxruntime.InferenceSession(arguments.tower)
    (features,) = session.run(["pooler_output"], {"pixel_values": pixels, "grid_thw": grid})
    np.save(arguments.features, features)
    print(f"{len(features)} tokens of {features.shape[1]} channels")


if __name__ == "__main__":
    main()
