"""Decodes images to RGB. The pixels are always those that Pillow gives.

A JPEG goes to simplejpeg, which has the same libjpeg-turbo as Pillow but writes straight into our buffer. Pillow gets
the other formats, CMYK, and every JPEG that libjpeg-turbo warns of, so it alone decides what is damaged.
"""

import io
import re
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.errors import CorruptDataError

# Pillow knows more formats, but runs other programs for some, such as Ghostscript for EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0\0\0"
    rb"|GIF8[79]a.{0,6}[\0-\x08]|II\*\0|MM\0\*|P[56]\s\d+\s\d+\s|\0\0\0\x0cjP  |\0\0\0.ftypavi[fs]",
    re.DOTALL,
)
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
# The JPEG segments that hold metadata. APP0 and APP14 are not among them, since they say how colours are stored.
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}
_JPEG_SCAN = 0xDA
_DIRECT_COLOURS = ("YCbCr", "Gray", "RGB")  # simplejpeg would convert CMYK by another formula than Pillow.
_MOST_DIRECT_PIXELS = 1 << 26  # A larger image goes to Pillow, which has a limit against decompression bombs.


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
    if not len(encoded):
        raise CorruptDataError(0, "it is null or empty, and reader.on_error=skip passes over such samples")
    try:
        return rgb_of(opened(io.BytesIO(without_metadata(encoded.tobytes()))))
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises errors of many types.
        raise CorruptDataError(0, pillow_reason(error)) from None


def jpeg_shape(head: Bytes) -> tuple[int, int, int] | None:
    """Return the shape of the pixels of a JPEG that needs no Pillow, or None. `head` must reach its first scan."""
    import simplejpeg

    if head[:2].tobytes() != b"\xff\xd8":
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(head)
    except (ValueError, LookupError):  # It has no name for some rare kinds of subsampling.
        return None
    shape = (int(height), int(width), 3)
    return shape if colours in _DIRECT_COLOURS and 0 < shape[0] * shape[1] <= _MOST_DIRECT_PIXELS else None


def decode_jpeg_into(encoded: Bytes, pixels: Bytes) -> None:
    """Decode a JPEG into `pixels`, which has its `jpeg_shape`, or raise CorruptDataError."""
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(encoded, fastdct=False, fastupsample=False, buffer=pixels, strict=True)
    except ValueError:
        _copy_pixels(decode_image(encoded), pixels)


def decode_into(encoded: Bytes, pixels: Bytes) -> None:
    """Decode any image into `pixels`, or raise CorruptDataError, as it does for one of another shape."""
    if jpeg_shape(encoded) == pixels.shape:
        decode_jpeg_into(encoded, pixels)
    else:
        _copy_pixels(decode_image(encoded), pixels)


def _copy_pixels(decoded: Bytes, pixels: Bytes) -> None:
    if decoded.shape != pixels.shape:
        raise CorruptDataError(0, "it has other dimensions than its header gave before")
    pixels[...] = decoded
