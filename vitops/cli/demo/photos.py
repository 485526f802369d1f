"""The demo's photos, read as a viewer would show them.

There are three exceptions. Colour profiles are ignored, a 16-bit TIFF with white as zero is read as a negative, and of
an animation or a document only the first frame is read.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitops.cli.errors import UsageError, first_line

# They ship inside scikit-image, whose documentation credits each. Small, since stock compiles a call per window.
_BUNDLED = ("chelsea", "coins", "page")
_MAX_ASPECT_RATIO = 200  # that the towers' image processors take
_MAX_SIDE = 2**14  # so that the margins of a long strip stay small


@dataclass(frozen=True)
class Photo:
    name: str
    size: tuple[int, int]  # width and height, upright
    image: Any  # RGB

    @property
    def label(self) -> str:
        return f"{Path(self.name).name}, {self.size[0]}x{self.size[1]}"


def read_photos(paths: list[Path]) -> list[Photo]:
    from PIL import Image, UnidentifiedImageError

    if not paths:
        import skimage.data

        return [_as_shown(name, Image.fromarray(getattr(skimage.data, name)())) for name in _BUNDLED]
    photos = []
    for path in paths:
        try:
            # Given a path, Pillow maps an uncompressed TIFF into memory, and then scrambles one that is turned.
            with path.open("rb") as file, Image.open(file) as image:
                photos.append(_as_shown(str(path), _upright(image)))
        except UnidentifiedImageError as error:
            raise UsageError(f"cannot read the image {path}: it is in no format that Pillow knows") from error
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise UsageError(f"cannot read the image {path}: {cause}") from error
    return photos


def _upright(image: Any) -> Any:
    from PIL import ExifTags, ImageOps

    image.load()
    exif = image.getexif()
    for tag in exif.keys() - {ExifTags.Base.Orientation}:  # they would be written back, and a mistyped one cannot be
        del exif[tag]
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _as_shown(name: str, image: Any) -> Photo:
    """On white, which shows through where it is transparent and beside it where it is very thin."""
    from PIL import Image

    size = image.size
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = image.convert("I").point(lambda value: value / 257 + 0.5)  # `convert` alone would clip it to white
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range: save it with 8 or 16 bits a channel")
    image = image.convert("RGBA")
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    shortest = -(-max(image.size) // _MAX_ASPECT_RATIO)
    canvas = Image.new("RGB", (max(image.width, shortest), max(image.height, shortest)), "white")
    canvas.paste(image, mask=image)
    return Photo(name, size, canvas)
