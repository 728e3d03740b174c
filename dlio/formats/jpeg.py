"""JPEG. Generated files are baseline JPEG, with Huffman tables under which nearly any byte is one coefficient.

Random bytes can therefore serve as the image data, one for each pixel. No encoder runs, and the file's size is known
beforehand.
"""

import functools
import struct

import numpy as np

from dlio._native.columns import Bytes
from dlio._native.containers import to_jpeg_scan
from dlio.formats.images import ImageWriter, image_format, nearly_square

_START = b"\xff\xd8"
_END = b"\xff\xd9"
_BLOCK_BYTES = 64
_COMMENT_HEAD_BYTES = 4
# The Huffman table: one code of each length from 1 to 7 bits, followed by a value of 7 down to 1 bits. Code and value
# always fill one byte, and no code stands for a run of zeros.
_CODES = bytes([1] * 7 + [0] * 9) + bytes(range(7, 0, -1))


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _opening() -> bytes:
    return _START + _segment(0xE0, b"JFIF\0" + struct.pack(">BBBHHBB", 1, 1, 0, 1, 1, 0, 0))


def _tables(height: int, width: int, channels: int) -> bytes:
    """Return the quantiser, the frame's header, the Huffman tables and the scan's header."""
    numbers = range(1, channels + 1)
    frame = struct.pack(">BHHB", 8, height, width, channels) + b"".join(bytes([n, 0x11, 0]) for n in numbers)
    scan = bytes([channels]) + b"".join(bytes([n, 0]) for n in numbers) + b"\0\x3f\0"
    bodies = {0xDB: b"\0" + b"\1" * 64, 0xC0: frame, 0xC4: b"\0" + _CODES + b"\x10" + _CODES, 0xDA: scan}
    return b"".join(_segment(marker, body) for marker, body in bodies.items())


@functools.lru_cache(64)
def _frame(size: int, dims: tuple[int, ...]) -> tuple[Bytes, int, Bytes, int]:
    """Return the bytes before the comment's text, the text's length, the bytes after it, and the scan's length."""
    if dims:
        height, width, channels = (*dims, 1)[:3]
        blocks = -(-height // 8) * -(-width // 8) * channels
        spare = 0
    else:
        room = size - len(_opening() + _tables(8, 8, 1) + _END) - _COMMENT_HEAD_BYTES
        down, across = nearly_square(room // _BLOCK_BYTES)
        height = 8 * down
        width = 8 * across
        channels = 1
        blocks = down * across
        spare = room - blocks * _BLOCK_BYTES
    before = _opening() + struct.pack(">BBH", 0xFF, 0xFE, spare + 2)
    after = _tables(height, width, channels)
    return np.frombuffer(before, np.uint8), spare, np.frombuffer(after, np.uint8), blocks * _BLOCK_BYTES


class _Writer(ImageWriter):
    """Writes JPEG files of noise."""

    channels = (1, 3)

    def image(self, file: int) -> Bytes:
        dims = self.recipe.record_dims
        before, spare, after, scan_bytes = _frame(self.recipe.size_in(file), dims)
        scan_at = len(before) + spare + len(after)
        data = self.noise(file, scan_at + scan_bytes + len(_END))
        data[: len(before)] = before
        data[scan_at - len(after) : scan_at] = after
        data[-2:] = tuple(_END)
        # Remove every 0xFF from the comment, or it could pass for a marker.
        data[len(before) : len(before) + spare] &= 0xFE
        to_jpeg_scan(data[scan_at:-2], (*dims, 1, 1, 1)[2])
        return data


FORMAT = image_format("JPEG", _Writer)
