"""However a photo was saved, the tower is shown what a person would see."""

import struct

import pytest
import torch

from vitops.cli.demo.photos import read_photos
from vitops.cli.demo.subject import Subject, cut_into_patches
from vitops.cli.towers import tiny_tower

Image = pytest.importorskip("PIL.Image")
numpy = pytest.importorskip("numpy")
transformers = pytest.importorskip("transformers")

WHITE, BLACK, GREY, RED, BLUE = (255,) * 3, (0,) * 3, (100,) * 3, (255, 0, 0), (0, 0, 255)


def halves(mode, left, right):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def with_palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image


def sixteen_bits(order):
    return Image.fromarray(numpy.tile(numpy.repeat([100 * 257, 0], 32), (32, 1)).astype(f"{order}u2"))


def read(image, path, **options):
    image.save(path, **options)
    (photo,) = read_photos([path])
    assert photo.image.mode == "RGB"
    return photo


SAVED = {
    "colour.jpg": (halves("RGB", RED, BLUE), {}, RED, BLUE),
    "grey.jpg": (halves("L", 100, 0), {}, GREY, BLACK),
    "fax.tiff": (halves("1", 1, 0), {}, WHITE, BLACK),
    "16 bits.png": (sixteen_bits("<"), {}, GREY, BLACK),
    "16 bits, big-endian.tiff": (sixteen_bits(">"), {}, GREY, BLACK),
    "16 bits.pgm": (sixteen_bits("<"), {}, GREY, BLACK),
    "palette.png": (with_palette(), {}, RED, BLUE),
    "transparent palette.gif": (with_palette(), {"transparency": 1}, RED, WHITE),
    "alpha.png": (halves("RGBA", (*BLACK, 0), (*BLACK, 155)), {}, WHITE, GREY),
    "alpha.webp": (halves("RGBA", (*BLACK, 0), (*RED, 255)), {"lossless": True}, WHITE, RED),
    "grey alpha.png": (halves("LA", (0, 0), (100, 255)), {}, WHITE, GREY),
    "transparent colour.png": (halves("RGB", RED, BLUE), {"transparency": RED}, WHITE, BLUE),
    "cmyk.jpg": (halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 255)), {}, RED, BLACK),
    "cmyk.tiff": (halves("CMYK", (255, 255, 0, 0), (0, 0, 0, 0)), {}, BLUE, WHITE),
}


@pytest.mark.parametrize("name", SAVED)
def test_colours(name, tmp_path):
    image, options, left, right = SAVED[name]
    shown = read(image, tmp_path / name, **options).image
    assert (*shown.getpixel((8, 8)), *shown.getpixel((56, 8))) == pytest.approx((*left, *right), abs=2)


@pytest.mark.parametrize(
    ("orientation", "size", "top_left"), [(2, (64, 32), BLUE), (6, (32, 64), RED), (8, (32, 64), BLUE)]
)
@pytest.mark.parametrize("name", ["RGB.jpg", "RGBA.png", "RGB.tiff", "CMYK.tiff"])
def test_exif_orientation(name, orientation, size, top_left, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = read(halves("RGB", RED, BLUE).convert(name.partition(".")[0]), tmp_path / name, exif=exif)
    assert photo.size == photo.image.size == size
    assert photo.image.getpixel((8, 8)) == pytest.approx(top_left, abs=2)


def test_a_mistyped_exif_tag_beside_the_orientation(tmp_path):
    orientation, resolution_as_text = struct.pack("<HHII", 0x112, 3, 1, 6), struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert read(halves("RGB", RED, BLUE), tmp_path / "turned.jpg", exif=exif).size == (32, 64)


@pytest.mark.parametrize(
    ("size", "canvas"), [((1, 1), (1, 1)), ((900, 2), (900, 5)), ((1, 401), (3, 401)), ((10**6, 1), (16_384, 82))]
)
def test_very_thin(size, canvas, tmp_path):
    photo = read(Image.new("RGB", size, RED), tmp_path / "thin.png")
    assert (photo.size, photo.image.size, photo.image.getpixel((0, 0))) == (size, canvas, RED)
    patches = cut_into_patches(photo, Subject(tiny_tower(), transformers.Qwen2VLImageProcessorPil(), ""))
    assert len(patches.pixels) == torch.prod(patches.keywords["grid_thw"]) > 0
