"""Tells the programs that no library can be preloaded into."""

import shutil
import struct
from contextlib import suppress

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_PT_INTERP = 3


def is_static(program: str) -> bool:
    """Return whether a program, named by its path or as on the PATH, is an executable without a dynamic loader."""
    path = shutil.which(program)
    if not path or path.rpartition("/")[2].startswith("ld-"):  # The loader itself has none, and does preload.
        return False
    with suppress(OSError, struct.error, OverflowError), open(path, "rb") as file:
        header = file.read(64)
        if header.startswith(_ELF_64_LITTLE_ENDIAN):
            table_start, entry_bytes, entries = struct.unpack_from("<Q14xHH", header, 32)
            file.seek(table_start)
            return all(struct.unpack_from("<I", file.read(entry_bytes))[0] != _PT_INTERP for _ in range(entries))
    return False
