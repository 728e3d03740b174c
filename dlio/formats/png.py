"""PNG. Generated files hold random pixels in stored deflate blocks, since noise would not compress."""

import functools
import struct

import numpy as np
from isal.isal_zlib import adler32

from dlio._native.checksum import crc32
from dlio._native.columns import Bytes
from dlio.formats.images import ImageWriter, image_format, nearly_square

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by channels
_BLOCK_BYTES = 65_535
_BLOCK_HEAD_BYTES = 5
# The signature, the framing of four chunks, the fields of IHDR, and zlib's header and checksum.
_FIXED_BYTES = len(_SIGNATURE) + 4 * 12 + 13 + 6


def _chunk(kind: bytes, *parts: bytes | Bytes) -> list[bytes | Bytes]:
    crc = functools.reduce(lambda value, part: crc32(part, value), parts, crc32(kind))
    return [struct.pack(">I", sum(map(len, parts))) + kind, *parts, struct.pack(">I", crc)]


def _stored_bytes(size: int) -> int:
    return size + _BLOCK_HEAD_BYTES * -(-size // _BLOCK_BYTES)


@functools.lru_cache(64)
def _fit(size: int) -> tuple[int, int, int]:
    """Return the height and width of a grey image in a file of `size` bytes, and the bytes left over."""
    room = size - _FIXED_BYTES
    height, width = nearly_square(2 * room - _stored_bytes(room), row_overhead=1)
    return height, width, room - _stored_bytes(height * (width + 1))


class _Writer(ImageWriter):
    """Writes PNG files of noise."""

    channels = tuple(_COLOUR_TYPES)

    def image(self, file: int) -> Bytes:
        if dims := self.recipe.record_dims:
            height, width, channels = (*dims, 1)[:3]
            spare = 0
        else:
            height, width, spare = _fit(self.recipe.size_in(file))
            channels = 1
        row_bytes = 1 + width * channels
        noise = self.noise(file, height * row_bytes + spare)
        rows = noise[: height * row_bytes]
        stream = list[bytes | Bytes]([b"\x78\x01"])
        rows[::row_bytes] = 0  # each row begins with its filter, which is none
        for at in range(0, len(rows), _BLOCK_BYTES):
            block = rows[at : at + _BLOCK_BYTES]
            stream += struct.pack("<BHH", at + len(block) == len(rows), len(block), len(block) ^ 0xFFFF), block
        parts = [
            _SIGNATURE,
            *_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)),
            *_chunk(b"paDd", noise[len(rows) :]),  # a lower-case first letter tells decoders to skip this chunk
            *_chunk(b"IDAT", *stream, struct.pack(">I", adler32(rows.data))),
            *_chunk(b"IEND"),
        ]
        return np.concatenate([np.frombuffer(part, np.uint8) for part in parts])


FORMAT = image_format("PNG", _Writer)
