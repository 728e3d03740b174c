"""The lines of a trace that is text, plain or gzipped, as far as they are whole."""

import codecs
import gzip
import time
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from dlio.errors import UsageError, failed
from dlio.meters.progress import log

_GZIP = b"\x1f\x8b"
_HEAD_BYTES = 64 << 10
_LINES_AT_ONCE = 50_000
_PROGRESS_SECONDS = 5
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
                lines = map(bytes.rstrip, iter(partial(file.readline, _LONGEST_LINE), b""))
                told = time.monotonic()
                for line in lines:
                    yield line
                    yield from islice(lines, _LINES_AT_ONCE)
                    if time.monotonic() - told > _PROGRESS_SECONDS:
                        told = time.monotonic()
                        log.info("Reading %s: %.0f%%", self.path, 100 * stored.tell() / self.path.stat().st_size)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            self.ends_early = True
        except OSError as error:
            raise UsageError(str(failed("read", self.path, error))) from None
