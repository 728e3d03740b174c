"""Tells a file's format from its bytes."""

import bz2
import lzma
import re
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import BinaryIO

import zstandard

from dlio import plugins
from dlio._native import csvtext, tfrecord
from dlio.errors import CorruptDataError
from dlio.formats.codecs import ZSTD_MAGIC
from dlio.formats.csv.encoding import detect_encoding
from dlio.formats.text_kinds import JSON_DOCUMENT, kind_of_text
from dlio.formats.zstd import LARGEST_WINDOW_BYTES

CLASSIC_NETCDF = "classic NetCDF"  # It is recognised only to be refused.
MEGATRON_INDEX_MAGIC = b"MMIDIDX\0\0"
TEXT_KINDS = ("csv", "jsonl", "text", JSON_DOCUMENT)

_HEAD_BYTES = 4096
_TEXT_BYTES = 1 << 20  # The most that is examined of a text with long lines.
_LINES_WANTED = 8
_ENOUGH_TEXT_BYTES = 32 << 10
_TWO_LINES = re.compile(rb"[^\n]*+\n[^\n]*+\n")
_BLOCK_BYTES = 1 << 20  # bzip2 and zstd give nothing before a block is whole.
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SIGNATURES = {
    _HDF5: "hdf5",
    b"\x93NUMPY": "npy",
    b"ARROW1\0\0": "arrow",
    b"CDF\1": CLASSIC_NETCDF,
    b"CDF\2": CLASSIC_NETCDF,
    b"CDF\5": CLASSIC_NETCDF,
}
_IMAGE_SIGNATURES = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg"}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0e-\x19\x1b-\x1f]")  # all but tabs and the ends of lines and pages


def _is_tfrecord(head: bytes) -> bool:
    with suppress(CorruptDataError):
        return len(tfrecord.scan(head[:12], 0)) > 0
    return False


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" and 0 in head  # the NUL padding tells it from a text that has the word there


def _is_parquet(head: bytes) -> bool:
    return head[:4] in (b"PAR1", b"PARE") and bool(_CONTROL_CHARACTER.search(head.decode("latin_1")))


def _is_arrow_stream(head: bytes) -> bool:
    """A stream begins with a marker, the padded length of its schema, and the offset of that schema's root."""
    length = int.from_bytes(head[4:8], "little")
    root = int.from_bytes(head[8:12], "little")
    return head.startswith(b"\xff\xff\xff\xff") and length % 8 == 0 and 0 < root < min(length, 64)


def _is_safetensors(head: bytes) -> bool:
    """The file begins with the length of a JSON object, which follows."""
    return head[4:8] == bytes(4) and head[8:10] == b'{"' and (b'"dtype"' in head or b'"__metadata__"' in head)


def _text_in(head: bytes, *, whole: bool) -> str | None:
    if head and csvtext.has_only_numbers(head):  # spares a table of numbers the slow search below
        return head.decode()
    decoded = detect_encoding(head, whole=whole)
    return decoded.text if decoded and decoded.text and not _CONTROL_CHARACTER.search(decoded.text) else None


def _kind_of_text(start: bytes, *, whole: bool) -> str | None:
    if rest := _TWO_LINES.match(start, _ENOUGH_TEXT_BYTES):
        start = start[: rest.end()]
        whole = False
    text = _text_in(start, whole=whole)
    return text and kind_of_text(text, whole=whole)


def _kind_of_long_lines(file: BinaryIO) -> str | None:
    """Return the kind of a text whose head has too few lines to tell. Little more is read than is examined."""
    file.seek(0)
    start = file.read(2 * _ENOUGH_TEXT_BYTES)
    if not _TWO_LINES.match(start, _ENOUGH_TEXT_BYTES):
        start += file.read(_TEXT_BYTES - len(start))
    return _kind_of_text(start, whole=len(start) < _TEXT_BYTES)


def _in_archive(file: BinaryIO) -> str | None:
    """Return the format of a zip archive, by its members."""
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # zipfile fails in many ways on a damaged one
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if any(name.endswith(".npy") for name in names):
            return "npz"
        with archive.open(names[0]) as member:
            head = member.read(_HEAD_BYTES)
            return "csv" if len(names) == 1 and _text_in(head, whole=len(head) < _HEAD_BYTES) else None
    return None


def decompressed_start(head: bytes, file: BinaryIO, most_bytes: int) -> bytes:
    """Return how the data of a compressed file begins, or nothing if it is not compressed."""
    with suppress(zlib.error, OSError, lzma.LZMAError, zstandard.ZstdError):
        if head.startswith((b"\x1f\x8b", b"\x78")):
            return zlib.decompressobj(47).decompress(head, most_bytes)  # 47 takes either header
        if head.startswith(b"\xfd7zXZ"):
            return lzma.LZMADecompressor().decompress(head, most_bytes)
        if head.startswith(b"BZh"):
            return bz2.BZ2Decompressor().decompress(head + file.read(_BLOCK_BYTES), most_bytes)
        if ZSTD_MAGIC.match(head):
            decompressor = zstandard.ZstdDecompressor(max_window_size=LARGEST_WINDOW_BYTES)
            data = head + file.read(min(_BLOCK_BYTES, most_bytes + zstandard.BLOCKSIZE_MAX))
            with decompressor.stream_reader(data, read_across_frames=True) as reader:
                return reader.read(most_bytes)
    return b""


def _has_user_block(file: BinaryIO) -> bool:
    """HDF5 may begin after a block of 512 bytes or any larger power of two, and that block may be text."""
    offset = 512
    while file.seek(offset) and (magic := file.read(len(_HDF5))):
        if magic == _HDF5:
            return True
        offset *= 2
    return False


def format_by_content(file: BinaryIO, added: Mapping[str, plugins.Format], *, any_text: bool = False) -> str | None:
    """Return the format of an open file, one of `TEXT_KINDS`, `CLASSIC_NETCDF`, or None.

    `added` are the plug-ins' formats. With `any_text` a text is just "text", which is far quicker.
    """
    head = file.read(_HEAD_BYTES)
    for signature in filter(head.startswith, _SIGNATURES):
        return _SIGNATURES[signature]
    if _is_tfrecord(head):
        return "tfrecord"
    if head.startswith(b"PK\3\4"):
        return _in_archive(file)
    for name, plugin in added.items():
        if plugin.recognises(head):
            return name
    for signature in filter(head.startswith, _IMAGE_SIGNATURES):
        return _IMAGE_SIGNATURES[signature]
    tests = {"webdataset": _is_tar, "parquet": _is_parquet, "arrow": _is_arrow_stream, "safetensors": _is_safetensors}
    for name, test in tests.items():
        if test(head):
            return name
    if inside := decompressed_start(head, file, _HEAD_BYTES if any_text else _TEXT_BYTES):
        if _is_tfrecord(inside):
            return "tfrecord"
        if _is_tar(inside):
            return "webdataset"
        if any_text and _text_in(inside, whole=len(inside) < _HEAD_BYTES):
            return "text"
        if kind := _kind_of_text(inside, whole=len(inside) < _HEAD_BYTES):
            return kind
    if _has_user_block(file):
        return "hdf5"
    whole = len(head) < _HEAD_BYTES
    if any_text:
        return "text" if _text_in(head, whole=whole) else None
    if not whole and head.count(b"\n") < _LINES_WANTED and _text_in(head, whole=False):
        return _kind_of_long_lines(file) or _kind_of_text(head, whole=False)
    return _kind_of_text(head, whole=whole)
