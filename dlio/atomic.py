"""Small files that are either whole or absent."""

import os
from contextlib import suppress
from pathlib import Path

from dlio.errors import failed


def write_atomically(path: Path, text: str, *, keep_earlier: bool = False) -> None:
    """Write `text` to `path` in one step. With `keep_earlier`, a `name.json` there becomes `name.1.json`, and so on."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("x", encoding="utf-8") as out:
            out.write(text)
            out.flush()
            os.fsync(out.fileno())
        if keep_earlier and os.path.lexists(path):
            numbers = (other.suffixes[-2][1:] for other in path.parent.glob(f"{path.stem}.*{path.suffix}"))
            last = max((int(number) for number in numbers if number.isdecimal()), default=0)
            with suppress(FileNotFoundError):  # another run has just moved it
                path.rename(path.with_suffix(f".{last + 1}{path.suffix}"))
        draft.replace(path)
    except OSError as error:
        raise failed("write", path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()
