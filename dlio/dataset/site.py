"""The folder that a dataset is generated in: what may be there already, and what may be removed.

Only files that a marker or a manifest names are ever removed.
"""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from dlio._native.paths import sync_file_system
from dlio.atomic import write_atomically
from dlio.dataset.listing import format_by_name
from dlio.dataset.manifest import (
    MANIFEST,
    MARKER,
    NUMBER,
    Manifest,
    parse,
    paths_of,
    read_manifest,
)
from dlio.dataset.trees import files_under
from dlio.errors import UsageError, failed
from dlio.formats import format_named
from dlio.formats.recipe import Recipe, workload_key
from dlio.meters.progress import log
from dlio.storage.folders import check_space, check_writable, make_folder


def busy(folder: str | Path) -> UsageError:
    return UsageError(f"another run is generating a dataset in {folder}. Wait for it to end.")


def in_the_way(path: str) -> UsageError:
    return UsageError(
        f"{path} is in the way: it is not part of a dataset that dlio generated. "
        "Choose another dataset.data_folder, or read the files there with workflow.generate_data=false."
    )


def check_matches(folder: str | Path, found: Recipe, recipe: Recipe) -> None:
    wanted = asdict(recipe)
    if differences := [
        f"{workload_key(field, found.split)} is {value} there and {wanted[field]} here"
        for field, value in asdict(found).items()
        if value != wanted[field]
    ]:
        raise UsageError(
            f"{folder} holds a different dataset: {'; '.join(differences)}. "
            "Choose another dataset.data_folder, or remove that dataset yourself."
        )


def named_by(folder: str | Path, recipe: Recipe | None) -> Callable[[str], bool]:
    """Return the test of whether a path is one of a recipe's files, or a companion of one."""
    if recipe is None:
        return lambda _: False
    paths = paths_of(folder, recipe)
    suffixes = ("", *format_named(recipe.format).companions)

    def is_named(path: str) -> bool:
        number = NUMBER.search(path)
        if not number or int(number[1]) >= len(paths):
            return False
        return any(paths[int(number[1])] + suffix == path for suffix in suffixes)

    return is_named


def _data_files(folder: Path) -> Iterator[str]:
    """Yield the data files below a folder, but for those of folders that are datasets of their own."""
    for place, folders, names in os.walk(folder):
        yield from (os.path.join(place, name) for name in names if format_by_name(name))
        folders[:] = [name for name in folders if name[0] != "." and not Path(place, name, "train").is_dir()]
        if any(Path(place, names["valid"]).exists() for names in (MANIFEST, MARKER)) and "valid" in folders:
            folders.remove("valid")


class Site:
    """One rank holds this, from `claim` until the dataset is whole or removed."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self._folder = folder
        self._recipe = recipe
        self._manifest_path = folder / MANIFEST[recipe.split]
        self._marker_path = folder / MARKER[recipe.split]
        self._companions = format_named(recipe.format).companions
        self._new_folders: list[Path] = []
        self._marker: int | None = None
        self.ours = False  # whether this run began to write the files

    def claim(self, needed_bytes: int) -> Manifest | None:
        """Return the manifest of a whole dataset that matches. Or else clear the way for one, and mark it."""
        folder = self._folder
        recipe = self._recipe
        manifest = read_manifest(folder, recipe.split)
        if manifest and (folder / recipe.split).is_dir() and any(files_under(folder / recipe.split)):
            check_matches(folder, manifest.recipe, recipe)
            return manifest
        check_writable(folder, "dataset.data_folder")
        try:
            unfinished = self._unfinished_files()
            reclaimed = sum(os.stat(path).st_blocks * 512 for path in unfinished)
            check_space(folder, "the dataset", needed_bytes, recipe.num_files_train, reclaimed)
            if self._marker is None:
                self._new_folders = make_folder(folder)
                self._lock(os.O_CREAT | os.O_EXCL)
            else:
                log.info("Redoing the unfinished dataset in %s.", folder)
            for path in unfinished:
                os.unlink(path)
            self._manifest_path.unlink(missing_ok=True)  # one that has outlived all of its files
            self.ours = True
            self._write_marker()
            paths = paths_of(folder, recipe)
            for file in range(min(len(paths), recipe.num_subfolders_train or 1)):
                self._new_folders[:0] = make_folder(Path(paths[file]).parent)
        except OSError as error:
            raise failed("prepare", error.filename or folder, error) from None
        return None

    def _lock(self, flags: int) -> None:
        try:
            self._marker = os.open(self._marker_path, os.O_RDWR | flags, 0o666)
            fcntl.flock(self._marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (FileExistsError, BlockingIOError):
            raise busy(self._folder) from None
        except OSError as error:  # Lustre mounted without flock, for one, has no locks to take
            if self._marker is None or error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        if not os.path.exists(self._marker_path):  # its owner finished while we opened it
            raise busy(self._folder)

    def _unfinished_files(self) -> list[str]:
        """Return the files of a marked dataset. Refuse any other file that is in the way."""
        folder = self._folder
        train = self._folder / self._recipe.split
        marked = None
        if os.path.exists(self._marker_path):
            self._lock(0)
            if text := self._marker_path.read_bytes():  # an empty one was cut short before any file was made
                marked = parse(text, self._marker_path).recipe

        is_marked = named_by(folder, marked)
        found = list(files_under(train)) if train.is_dir() else [str(train)] * os.path.lexists(train)
        foreign = [path for path in found if not is_marked(path) and not os.path.basename(path).startswith(".")]
        if folder.is_dir() and not (folder / "train").is_dir():  # a new train/ would hide these from later runs
            foreign += islice(_data_files(folder), 1)
        if foreign:
            raise in_the_way(min(foreign))
        return list(filter(is_marked, found))

    def _write_marker(self) -> None:
        assert self._marker is not None
        os.ftruncate(self._marker, 0)
        os.pwrite(self._marker, Manifest(self._recipe, 0).text().encode(), 0)
        os.fsync(self._marker)

    def finish(self, file_bytes: int | list[int]) -> Manifest:
        """Write the manifest, which makes the dataset whole."""
        manifest = Manifest(self._recipe, file_bytes)
        write_atomically(self._manifest_path, manifest.text())
        with suppress(OSError):
            os.unlink(self._marker_path)
        self.release()
        return manifest

    def release(self) -> None:
        """Let other runs have the folder."""
        if self._marker is not None:
            os.close(self._marker)
            self._marker = None

    def remove(self) -> None:
        """Remove the files that this run generated, and the folders that it made if they are then empty."""
        folder = self._folder
        try:
            with suppress(FileNotFoundError):
                os.replace(self._manifest_path, self._marker_path)  # from here on it is not whole
            for path in paths_of(folder, self._recipe):
                for suffix in ("", *self._companions):
                    with suppress(FileNotFoundError):
                        os.unlink(path + suffix)
            self._marker_path.unlink(missing_ok=True)
        except OSError as error:
            raise failed("remove", error.filename, error) from None
        for place in self._new_folders:
            with suppress(OSError):
                place.rmdir()
        log.info("Removed the generated files from %s.", folder)


def flush(folder: Path) -> None:
    """Wait until what this host wrote to a folder's file system is on the storage."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file_system(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise failed("write", folder, error) from None
