"""Image files as people save them."""

import os
import sys
import warnings
from contextlib import nullcontext
from typing import Any, BinaryIO

import numpy as np

from clinfer.errors import ClinferError, ClinferWarning, import_extra
from clinfer.vision.checks import checked_size

# Pillow would hand some other formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jfif png bmp gif tif tiff webp ppm pgm pbm jp2 avif".split()  # noqa: SIM905
)


def read_image(file: str | os.PathLike[str] | BinaryIO, name: str) -> np.ndarray:
    """Upright uint8 pixels: (height, width, 3), or (height, width) for grey."""
    pillow, operations = import_extra("PIL.Image", "vision"), import_extra("PIL.ImageOps", "vision")
    pillow.init()
    formats = [name for name in _FORMATS if name in pillow.OPEN]
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that lies sideways.
        with (
            open(file, "rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as opened,
            pillow.open(opened, formats=formats) as image,
        ):
            checked_size("Its size", image.size[::-1])
            image.load()
            try:
                operations.exif_transpose(image, in_place=True)
            except Exception:  # damaged metadata is no reason to lose a sound picture
                warnings.warn(f"The image {name} has damaged EXIF data.", ClinferWarning, stacklevel=3)
            return pixels_of(image)
    except pillow.UnidentifiedImageError:
        raise ClinferError(f"Can't read the image {name}: it is none of {', '.join(formats)}.") from None
    except Exception as error:  # decoders raise all kinds
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise ClinferError(f"Can't read the image {name}: {reason}.") from error


def is_pillow_image(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def pixels_of(image: Any) -> np.ndarray:
    pillow = import_extra("PIL.Image", "vision")
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these at 255
        levels = np.nan_to_num(np.asarray(image, np.float32))
        fitting = (white for white in (1, 255) if levels.max() <= 2 * white)  # filters overshoot a little
        white = next(fitting, 65535) if image.mode == "F" else 65535
        return np.rint(levels * (255 / white)).clip(0, 255).astype(np.uint8)
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB"))
