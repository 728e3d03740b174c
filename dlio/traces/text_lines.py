"""The lines of a trace that is text, plain or gzipped, as far as they are whole."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from dlio.errors import UsageError, failed

_GZIP = b"\x1f\x8b"
_HEAD_BYTES = 64 << 10
_LONGEST_LINE = 16 << 20  # What is longer comes in pieces, which no reader understands.


def text_head(head: bytes) -> bytes:
    """Return the start of the text, from the first bytes of its file."""
    if head.startswith(_GZIP):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
        except zlib.error:
            return b""
    return head.removeprefix(codecs.BOM_UTF8)


class TextLines:
    """Yields lines without their ends. Afterwards, `ends_early` tells whether the gzip stream broke off."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ends_early = False

    def __iter__(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as stored:
                file = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(_GZIP) else stored
                yield file.readline(_LONGEST_LINE).removeprefix(codecs.BOM_UTF8).rstrip()
                yield from map(bytes.rstrip, iter(partial(file.readline, _LONGEST_LINE), b""))
        except (EOFError, gzip.BadGzipFile, zlib.error):
            self.ends_early = True
        except OSError as error:
            raise UsageError(str(failed("read", self.path, error))) from None
