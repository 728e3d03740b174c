"""Tells a file's format from its bytes."""

import bz2
import lzma
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from dlio import plugins
from dlio._native import tfrecord
from dlio.errors import CorruptDataError
from dlio.formats.csv.dialect import encoding_of

_HEAD_BYTES = 4096
_HDF5 = b"\x89HDF\r\n\x1a\n"
_PNG = b"\x89PNG\r\n\x1a\n"
_CONTROLS = bytes(set(range(32)) - set(b"\t\r\n"))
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
    return head[257:262] == b"ustar"


def _is_text(head: bytes) -> bool:
    encoding, _ = encoding_of(head)
    return bool(head and encoding) and (encoding != "utf-8" or head.translate(None, _CONTROLS) == head)


def _in_archive(file: BinaryIO) -> str | None:
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # zipfile fails in many ways on a damaged one
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if any(name.endswith(".npy") for name in names):
            return "npz"
        with archive.open(names[0]) as member:
            return "csv" if len(names) == 1 and _is_text(member.read(_HEAD_BYTES)) else None
    return None


def format_by_content(file: BinaryIO, added: Mapping[str, plugins.Format]) -> str | None:
    """Any text counts as "csv"."""
    head = file.read(_HEAD_BYTES)
    at = 512
    if head.startswith((_HDF5, b"\x93NUMPY")):
        return "hdf5" if head.startswith(_HDF5) else "npy"
    if _is_tfrecord(head):
        return "tfrecord"
    if head.startswith(b"PK\3\4"):
        return _in_archive(file)
    for name in (name for name, plugin in added.items() if plugin.recognises(head)):
        return name
    if head.startswith((b"\xff\xd8\xff", _PNG)):
        return "png" if head.startswith(_PNG) else "jpeg"
    if (head[:4] in (b"PAR1", b"PARE") or _is_tar(head)) and not _is_text(head):
        return "webdataset" if _is_tar(head) else "parquet"
    for mark in filter(head.startswith, _DECOMPRESSORS):
        with suppress(zlib.error, OSError, lzma.LZMAError):
            inside = _DECOMPRESSORS[mark]().decompress(head + file.read(1 << 20 if mark == b"BZh" else 0), _HEAD_BYTES)
            if _is_tfrecord(inside) or _is_text(inside):
                return "tfrecord" if _is_tfrecord(inside) else "csv"
            if _is_tar(inside):
                return "webdataset"
    while file.seek(at) and (mark := file.read(8)):  # behind a user block, which may be text
        if mark == _HDF5:
            return "hdf5"
        at *= 2
    return "csv" if _is_text(head) else None
