"""Asks charset-normalizer for the encoding of a file of text."""

import codecs
import re
from contextlib import suppress
from typing import NamedTuple

from dlio.errors import DlioError, UsageError, damaged

UTF_8 = "utf_8"
WINDOWS_1252_NOTE = "Some files are not UTF-8, and are read as Windows-1252. If they are not, save them as UTF-8."

# The encodings that the library may choose from. Given all that it knows, it read short Shift JIS and GBK tables as
# UTF-16, which turns their numbers into text. A table in UTF-16 has NUL bytes, and a table in any other has none.
# Latin-1 accepts all bytes, and so serves for the many encodings that agree with ASCII on digits and delimiters.
_WITH_NUL_BYTES = ["utf_16", "utf_16_le", "utf_16_be"]
_WITHOUT_NUL_BYTES = ["cp1252", "latin_1"]
_UTF_32 = re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff|([^\0]\0\0\0){2}|(\0\0\0[^\0]){2}")


class DecodedHead(NamedTuple):
    """The first bytes of a text file, decoded."""

    encoding: str  # a codec that decodes any part of the file, and so never the "utf_16" that needs a byte-order mark
    start: int  # the offset of the text, after any byte-order mark
    text: str


def not_text(path: str, head: bytes, *, decompressed: bool) -> DlioError:
    """Return the error for a file whose first bytes are in no encoding that dlio reads."""
    if _UTF_32.match(head):
        return UsageError(f"{path} is in UTF-32. Save it as UTF-8.")
    reason = "it has NUL characters, and is not text in UTF-8, UTF-16 or an encoding of single bytes"
    return damaged(path, max(0, head.find(0)), reason, decompressed=decompressed)


def detect_encoding(head: bytes, *, whole: bool) -> DecodedHead | None:
    """Decode the first bytes of a file, or return None if they are not text. `whole` says that no bytes follow."""
    # The usual case need not wait for the library, which takes 10 ms a file. Valid UTF-8 is hardly ever an accident.
    if 0 not in head:
        with suppress(UnicodeDecodeError):
            start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
            decoder = codecs.getincrementaldecoder(UTF_8)("replace" if start else "strict")
            return DecodedHead(UTF_8, start, decoder.decode(head[start:], final=whole))
    from charset_normalizer import from_bytes

    # The library rejects an encoding in which the bytes end inside a character.
    end = len(head)
    while not whole and end > len(head) // 2 and (end % 2 or not head[end - 2 : end].isascii()):
        end -= 1
    # Its measure of noise is made for prose and would reject many tables, so there is no threshold.
    is_wide = 0 in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    candidates = _WITH_NUL_BYTES if is_wide else _WITHOUT_NUL_BYTES
    matches = from_bytes(head[:end], cp_isolation=candidates, threshold=float("inf"), preemptive_behaviour=False)
    match = matches.best()
    if match is None or "\0" in (text := str(match)):
        return None
    # Almost any bytes are valid UTF-16, a damaged ASCII table included, but only a real table comes out mostly ASCII.
    if 0 in head and not match.bom and 2 * len(text.encode("ascii", "ignore")) <= len(text):
        return None
    encoding = match.encoding
    if encoding == "utf_16":
        encoding = "utf_16_be" if head.startswith(codecs.BOM_UTF16_BE) else "utf_16_le"
    return DecodedHead(encoding, len("\ufeff".encode(encoding)) if match.bom else 0, text)


def is_single_byte(characters: int, strays: int) -> bool:
    """Return whether a text is not UTF-8, given what `count_utf8` found in all of it.

    A corpus from the web often has a few bytes that are not UTF-8 among many characters that are.
    """
    return strays > characters
