"""The served folder: which paths lie in it, and which files it has."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dlio.dataset.manifest import MANIFEST
from dlio.errors import UsageError

# The files that dlio leaves for a reader.
OUTCOME_NAME = re.compile(r"(result|mix|capacity)(\.\d+)?\.json")
_OWN_NAME = re.compile(r"(result|summary|mix|capacity|run|sweep|live)([.-].+)?\.(json|csv)|.+\.(ya?ml|log)")
_USUAL_OUTCOMES = ("result.json", "mix.json", "capacity.json")
_MOST_OTHER_FILES = 200


class OutsideError(UsageError):
    """A path leads out of the served folder."""


def is_inside(root: Path, path: str | Path) -> bool:
    return Path(os.path.realpath(root / path)).is_relative_to(root)


def inside(root: Path, name: str | Path) -> Path:
    """Return the real path that a name has, or refuse one that `..` or a symbolic link takes out of `root`."""
    if not re.fullmatch(r"[^\0\ud800-\udfff]{0,4096}", str(name)):
        raise UsageError("that is no file's name.")
    if not is_inside(root, name):
        raise OutsideError(f"{name} lies outside {root}. Copy it there, or serve a folder that holds both.")
    return Path(os.path.realpath(root / name))


def name_in(root: Path, path: Path) -> str:
    return str(path.relative_to(root))


def _entries(folder: Path) -> tuple[list[str], list[str]]:
    """Return the subfolders and the plain files. A folder of many other files is a dataset, and is left early."""
    folders = []
    files = []
    others = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or not entry.name.isprintable():
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            elif entry.is_file(follow_symlinks=False):
                files.append(entry.name)
                others += not _OWN_NAME.fullmatch(entry.name)
            if others > _MOST_OTHER_FILES and not any((folder / name).exists() for name in _USUAL_OUTCOMES):
                return [], []
    return ([], []) if any(name in files for name in MANIFEST.values()) else (folders, files)


def _all_entries(folder: Path) -> tuple[list[str], list[str]]:
    entries = [entry for entry in folder.iterdir() if entry.name.isprintable() and not entry.name.startswith(".")]
    own = [entry for entry in entries if not entry.is_symlink()]
    return [entry.name for entry in own if entry.is_dir()], [entry.name for entry in own if entry.is_file()]


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk as `os.walk` does, past hidden names, symbolic links and datasets. The caller may remove subfolders."""
    pending = [root]
    while pending:
        folder = pending.pop()
        folders, files = _all_entries(folder) if folder == root else _entries(folder)
        yield folder, folders, files
        pending += [folder / name for name in folders]
