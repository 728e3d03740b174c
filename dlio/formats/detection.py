"""Tells a file's format from its bytes."""

import bz2
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from dlio import plugins
from dlio._native import tfrecord
from dlio.errors import CorruptDataError
from dlio.formats.csv.encoding import detect_encoding

_HEAD_BYTES = 4096
_HDF5 = b"\x89HDF\r\n\x1a\n"
_PNG = b"\x89PNG\r\n\x1a\n"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")  # all but the tab and the line ends
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: zlib.decompressobj(31),
    b"\x78": zlib.decompressobj,
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ": lzma.LZMADecompressor,
}


def _is_tfrecord(head: bytes) -> bool:
    with suppress(CorruptDataError):
        return len(tfrecord.scan(head[:12], 0)) > 0
    return False


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" and 0 in head  # the NUL padding tells it from a text that has the word there


def _is_parquet(head: bytes) -> bool:
    return head[:4] in (b"PAR1", b"PARE") and bool(_CONTROL_CHARACTER.search(head.decode("latin_1")))


def _is_text(head: bytes) -> bool:
    decoded = detect_encoding(head, whole=len(head) < _HEAD_BYTES)
    return bool(decoded and decoded.text and not _CONTROL_CHARACTER.search(decoded.text))


def _in_archive(file: BinaryIO) -> str | None:
    """Return the format of a zip archive, by its members."""
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # zipfile fails in many ways on a damaged one
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if any(name.endswith(".npy") for name in names):
            return "npz"
        with archive.open(names[0]) as member:
            return "csv" if len(names) == 1 and _is_text(member.read(_HEAD_BYTES)) else None
    return None


def format_by_content(file: BinaryIO, added: Mapping[str, plugins.Format]) -> str | None:
    """Return the format of an open file, or None. `added` are the plug-ins' formats. Any text counts as "csv"."""
    head = file.read(_HEAD_BYTES)
    if head.startswith(_HDF5):
        return "hdf5"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if _is_tfrecord(head):
        return "tfrecord"
    if head.startswith(b"PK\3\4"):
        return _in_archive(file)
    for name, plugin in added.items():
        if plugin.recognises(head):
            return name
    if head.startswith(_PNG):
        return "png"
    if head.startswith(b"\xff\xd8\xff"):
        return "jpeg"
    if _is_tar(head):
        return "webdataset"
    if _is_parquet(head):
        return "parquet"
    for magic in filter(head.startswith, _DECOMPRESSORS):
        with suppress(zlib.error, OSError, lzma.LZMAError):
            more = file.read(1 << 20) if magic == b"BZh" else b""  # bzip2 gives nothing before a block is whole
            inside = _DECOMPRESSORS[magic]().decompress(head + more, _HEAD_BYTES)
            if _is_tfrecord(inside):
                return "tfrecord"
            if _is_tar(inside):
                return "webdataset"
            if _is_text(inside):
                return "csv"
    # HDF5 may begin after a user block of 512 bytes or any larger power of two, and that block may be text.
    offset = 512
    while file.seek(offset) and (magic := file.read(8)):
        if magic == _HDF5:
            return "hdf5"
        offset *= 2
    return "csv" if _is_text(head) else None
