"""The served folder: which paths lie in it, and which files it has."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dlio.dataset.manifest import MANIFEST
from dlio.errors import UsageError

SWEEPS = "sweeps"  # A sweep whose file names no folder runs in a subfolder of this.
# The files that dlio leaves for a reader.
OUTCOME_NAME = re.compile(r"(result|mix|capacity)(\.\d+)?\.json")
_OWN_NAME = re.compile(r"(result|summary|mix|capacity|live)([.-].+)?\.(json|csv)|.+\.(ya?ml|log)")
_OUTCOMES = ("result.json", "mix.json", "capacity.json")
_SIGNS_OF_NO_STUDY = {*MANIFEST.values(), "zarr.json", ".zarray", ".zgroup", "pyvenv.cfg", "conda-meta"}
_PROGRAMS_FOLDERS = {"node_modules", "site-packages", "__pycache__"}
_MOST_OTHER_FILES = 200  # A folder with so many files that are not dlio's is taken for a dataset.
_MOST_FOLDERS = 30_000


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


def sweep_folder(name: str) -> str:
    """Return where the file `name` runs as a sweep. `s.yaml` and `s.json` each have a folder of their own."""
    stem, suffix = os.path.splitext(name)
    return f"{SWEEPS}/{stem}" if suffix == ".yaml" else f"{SWEEPS}/{stem}-{suffix[1:]}"


def name_in(root: Path, path: Path) -> str:
    return str(path.relative_to(root))


def _entries(folder: Path, *, is_top: bool) -> tuple[list[str], list[str]]:
    """Return the subfolders and the plain files, or none if the folder is a dataset's or a program's."""
    folders = []
    files = []
    others = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in _SIGNS_OF_NO_STUDY and not is_top:
                return [], []
            if entry.name.startswith(".") or not entry.name.isprintable():
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            elif entry.is_file(follow_symlinks=False):
                files.append(entry.name)
                others += not _OWN_NAME.fullmatch(entry.name)
            if others == _MOST_OTHER_FILES and not is_top and not any((folder / name).exists() for name in _OUTCOMES):
                return [], []
    return [name for name in folders if name not in _PROGRAMS_FOLDERS], files


def walk(top: Path, warnings: list[str]) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk as `os.walk` does, past hidden names, symbolic links and datasets. The caller may remove subfolders."""
    pending = deque([top])
    for _ in range(_MOST_FOLDERS):
        folder = pending.popleft()
        folders, files = _entries(folder, is_top=folder == top)
        yield folder, folders, files
        pending += [folder / name for name in folders]
        if not pending:
            return
    warnings.append(f"Only the nearest {_MOST_FOLDERS:,} subfolders were searched. Serve a smaller folder.")
