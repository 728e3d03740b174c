"""A user's file as text to edit, and the encoding in which it is saved again."""

import re
from contextlib import suppress

from dlio.encoding import decode_text

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "latin-1")
_DECLARED_ENCODING = re.compile(r"""\A(<\?xml[^>]*\sencoding\s*=\s*["'])([\w.-]+)""")


def decoded(data: bytes) -> tuple[str, str]:
    """Return a file's text, and the encoding in which to save it.

    XML says which encoding it has, and is saved as UTF-8. For other files that is a guess, and the same guess in
    saving gives back the same bytes.
    """
    text = decode_text(data)
    if declared := _DECLARED_ENCODING.match(text):
        with suppress(LookupError, ValueError):
            if not declared[2].lower().startswith("utf"):
                text = data.decode(declared[2])
        is_utf8 = declared[2].lower() == "utf-8"
        return text if is_utf8 else _DECLARED_ENCODING.sub(r"\1utf-8", text), "utf-8"
    candidates = () if text.lstrip().startswith("<") else _ENCODINGS
    return text, next((name for name in candidates if text.encode(name, "replace") == data), "utf-8")
