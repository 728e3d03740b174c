"""Where the release's files are, and how a test takes a copy of them."""

import json
import shutil
from pathlib import Path

DATA = Path(__file__).parent / "data"


def document(name):
    return json.loads((DATA / name).read_text())


def copy(name):
    """Copy a folder to the same relative path in the test's own folder, with new times as after a checkout."""
    shutil.copytree(DATA / name, name, copy_function=shutil.copyfile)
    return Path(name)


def state(folder):
    """Every file's bytes, inode and time, so that one which was written again with the same bytes shows too."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_ino, path.stat().st_mtime_ns) for path in files}
