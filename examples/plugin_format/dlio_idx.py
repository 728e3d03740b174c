"""Two plug-ins: the IDX format, in which MNIST comes, and an engine that reads through Python's buffered files."""

import io
import math
import struct
from typing import BinaryIO

import numpy as np

from dlio.plugins import Engine, Format, Samples

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class Idx(Format):
    suffixes = ("-ubyte",)

    def recognises(self, head: bytes) -> bool:
        return len(head) >= 8 and head[:2] == b"\0\0" and head[2] in _TYPES and head[3] > 0

    def locate(self, file: BinaryIO) -> Samples:
        code, axes = struct.unpack(">2xBB", file.read(4))
        count, *shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        start = file.tell()
        size = math.prod(shape) * np.dtype(_TYPES[code]).itemsize
        if not size or start + count * size != file.seek(0, io.SEEK_END):
            raise ValueError(f"its size is not that of {count} samples of {shape}")
        return Samples(start + size * np.arange(count), size, _TYPES[code], shape)


class Buffered(Engine):
    def open(self, path: str) -> io.BufferedReader:
        return open(path, "rb")

    def read(self, handle: io.BufferedReader, offset: int, out: memoryview) -> int:
        handle.seek(offset)
        return handle.readinto(out)

    def close(self, handle: io.BufferedReader) -> None:
        handle.close()
