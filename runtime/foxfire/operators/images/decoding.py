"""Decodes image files, through Pillow."""

import importlib.util
import io
from collections.abc import Callable

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import check_choice
from foxfire.operators.record import operator

# The standard's formats. Pillow knows more, and hands some of those to other programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def image_decoder(*, pixel_format: str = "RGB") -> Callable[[Array], Array]:
    check_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    if importlib.util.find_spec("PIL") is None:
        raise FoxfireError(Status.UNSUPPORTED_OPERATOR, "decoding images needs Pillow: pip install pillow")
    with importing():
        from PIL import Image

    mode, channels = ("L", 1) if pixel_format == "Grayscale" else ("RGB", 3)

    def decode(encoded: Array) -> Array:
        try:
            with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
                check_tensor_size((image.height, image.width, channels), 1)
                pixels = np.atleast_3d(np.array(image.convert(mode)))
        except Image.DecompressionBombError as error:
            raise FoxfireError(Status.NO_SYSTEM_MEMORY, str(error)) from None
        except (OSError, SyntaxError, ValueError):  # The standard asks for an empty image, and not an error.
            return np.empty((0, 0, channels), np.uint8)
        return pixels[..., ::-1] if pixel_format == "BGR" else pixels

    return decode


operator("ImageDecoder", kernels={20: image_decoder}, factory=True)
