"""Fuzzes the parsers of lines, JSON and Zstandard's blocks. It is run as parsers.py is."""

import json
import sys
from contextlib import suppress

import atheris
import numpy as np
from kernel_inputs import exact, whole

from dlio._native import jsontext, lines
from dlio.errors import CorruptDataError
from dlio.formats.zstd import FrameDecompressor


def text_lines(data: bytes, option: int) -> None:
    raw = exact(data)
    encoding = option % len(lines.ENCODINGS)
    found, used, seen = lines.find(raw, encoding, option > 127)
    assert len(found) <= seen <= used <= len(data)
    assert (lines.count_utf8(raw)[1] == 0) == (data.decode(errors="ignore").encode() == data)
    lines.as_utf8(raw, found, np.full(len(found), encoding))
    encodings = np.array([encoding])
    text, line = lines.as_utf8(raw, lines.trimmed(raw, whole(len(raw)), encodings), encodings)
    lines.copy(text, line, whole(len(text)), np.empty(len(text), np.uint8))


def json_line(data: bytes, option: int) -> None:
    raw = exact(data)
    key = b"a.b" if option & 1 else b"a"
    (holds,), _ = jsontext.survey(raw, whole(len(raw)), key)
    if holds:
        json.loads(data.decode(), parse_int=str)
    for delivery in jsontext.Delivery.__members__.values():
        with suppress(CorruptDataError):
            reader = jsontext.FieldReader(key, delivery, 1, bool(option & 2))
            reader.decode(whole(option), whole(len(raw)), raw, np.empty(option, np.uint8))
    jsontext.LineChecker().decode(whole(0), whole(len(raw)), raw, raw)


def zstd_frame(data: bytes, option: int) -> None:
    frame = FrameDecompressor()
    with suppress(OSError):
        for part in (b"\x28\xb5\x2f\xfd" + data[:option], data[option:]):
            assert frame.eof or frame.decompress_into(part, np.empty(1000, np.uint8)) <= 1000


PARSERS = (text_lines, json_line, zstd_frame)


def one_input(data: bytes) -> None:
    if len(data) > 2:
        with suppress(CorruptDataError):
            PARSERS[data[0] % len(PARSERS)](data[2:], data[1])


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
