"""Decodes images to RGB with Pillow."""

import io
import re
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.errors import CorruptDataError

# Pillow knows more formats, but runs other programs for some, such as Ghostscript for EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0\0\0"
    rb"|GIF8[79]a.{0,6}[\0-\x08]|II\*\0|MM\0\*|P[56]\s\d+\s\d+\s|\0\0\0\x0cjP  ",
    re.DOTALL,
)
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
# The JPEG segments that hold metadata. APP0 and APP14 are not among them, since they say how colours are stored.
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}
_JPEG_SCAN = 0xDA


def begins_as_image(encoded: Bytes) -> bool:
    return bool(_SIGNATURE.match(encoded[:16].tobytes()))


def opened(file: Any) -> Any:
    """Open an image by its content, whatever its suffix. ImageNet itself has a PNG named as a JPEG."""
    from PIL import Image

    return Image.open(file, formats=_FORMATS)


def rgb_of(image: Any) -> Bytes:
    """Return 8-bit RGB pixels. Pillow would clip deeper grey values at 255, so those are scaled here."""
    if image.mode == "RGB":
        return np.asarray(image)
    if image.mode[0] not in "IF":
        image.info.pop("transparency", None)  # It is dropped anyway, and Pillow would warn of that.
        return np.asarray(image.convert("RGB"))
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
        raise ValueError("its values are floats or have more than 16 bits, so they have no RGB colour")
    return np.repeat((values >> 8).astype(np.uint8)[..., None], 3, axis=2)


def _png_without_metadata(data: bytes) -> bytes:
    kept = [_PNG]
    at = len(_PNG)
    while at < len(data):
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if data[at + 4 : at + 8] in _PNG_PIXEL_CHUNKS:
            kept.append(data[at:end])
        at = end
    return b"".join(kept)


def _jpeg_without_metadata(data: bytes) -> bytes:
    kept = [data[:2]]
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != _JPEG_SCAN:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] not in _JPEG_METADATA:
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, data[at:]])


def without_metadata(data: bytes) -> bytes:
    """Return a JPEG or a PNG with only what its pixels need.

    Pillow parses metadata as it opens an image, and refuses a sound one for a large text or a broken colour profile.
    """
    if data.startswith(_PNG):
        return _png_without_metadata(data)
    return _jpeg_without_metadata(data) if data.startswith(b"\xff\xd8") else data


def pillow_reason(error: Exception) -> str:
    return "Pillow finds no image in it" if "cannot identify" in str(error) else f"Pillow says: {error}".rstrip(".")


def decode_image(encoded: Bytes) -> Bytes:
    """Return an image's pixels as (height, width, 3), or raise CorruptDataError."""
    try:
        return rgb_of(opened(io.BytesIO(without_metadata(encoded.tobytes()))))
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises errors of many types.
        raise CorruptDataError(0, pillow_reason(error)) from None
