"""The folder that a dataset is generated in: what may be there already, and what may be removed.

Only files that a marker or a manifest names are ever removed.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import lru_cache
from itertools import islice

from dlio.dataset.file_names import format_by_name
from dlio.dataset.manifest import MANIFEST, MARKER, Manifest, number_of, parse, paths_of, read_manifest, remedy_for
from dlio.errors import DlioError, UsageError, resized
from dlio.formats import format_named
from dlio.formats.recipe import Recipe, workload_key
from dlio.meters.progress import log
from dlio.storage.backend import Backend
from dlio.storage.lock import LockedError


def _check_matches(folder: str, found: Recipe, recipe: Recipe) -> None:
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


class GenerationFolder:
    """One split's place in a backend. One rank holds it, from `claim` until the dataset is whole or removed."""

    def __init__(self, backend: Backend, recipe: Recipe) -> None:
        self._backend = backend
        self._folder = backend.place
        self._recipe = recipe
        self._split_folder = self._path(recipe.split)
        self._manifest_path = self._path(MANIFEST[recipe.split])
        self._marker_path = self._path(MARKER[recipe.split])
        self._lock = backend.lock(self._marker_path)  # The marker is the lock, and its note is the recipe.
        self._marked = False
        self._in_parts = False
        self._new_folders: list[str] = []
        self.ours = False  # whether this run began to write the files

    def _path(self, name: str) -> str:
        return self._backend.normalised(os.path.join(self._folder, name))

    def _files(self, recipe: Recipe) -> Iterator[str]:
        """Yield the paths of a recipe's files, of their companions and of their list."""
        writer = format_named(recipe.format).writer(recipe)
        for file, path in enumerate(paths_of(self._backend, recipe)):
            yield path
            yield from writer.companions(path, file)
        if shard_list := self._shard_list_path(recipe):
            yield shard_list

    def _folders(self, recipe: Recipe, files: int) -> Iterator[str]:
        """Yield the folders of the first `files`, each before those within it."""
        writer = format_named(recipe.format).writer(recipe)
        for path in paths_of(self._backend, recipe, files):
            yield os.path.dirname(path)
            yield from writer.subfolders(path)

    def _shard_list_path(self, recipe: Recipe) -> str | None:
        shard_list = format_named(recipe.format).shard_list
        return self._path(f"{recipe.split}/{shard_list.name}") if shard_list else None

    def _named_by(self, recipe: Recipe | None) -> Callable[[str], bool]:
        """Return the test of whether a path is one of a recipe's files, or a companion of one."""
        if recipe is None:
            return lambda _: False
        paths = paths_of(self._backend, recipe)
        writer = format_named(recipe.format).writer(recipe)
        shard_list = self._shard_list_path(recipe)

        @lru_cache(2)  # The files of a store are listed together.
        def with_companions(file: int) -> set[str]:
            return {paths[file], *writer.companions(paths[file], file)}

        def is_named(path: str) -> bool:
            file = number_of(path)
            return path == shard_list or (file is not None and file < len(paths) and path in with_companions(file))

        return is_named

    def _has_files(self) -> bool:
        return any(self._backend.paths_below(self._split_folder))

    def _can_reuse(self, manifest: Manifest) -> bool:
        """Return False if a manifest has outlived all of its files. Refuse one that is not of the dataset wanted.

        A mounted folder is listed, because a network client may fetch a small file whole for a stat. Elsewhere the
        first and the last file stand for all, because the keys to a bucket may not be allowed to list it.
        """
        backend = self._backend
        paths = paths_of(backend, manifest.recipe)
        sizes = manifest.sizes(len(paths))
        ends = {} if backend.mount(self._folder) else {file: backend.size(paths[file]) for file in (0, len(paths) - 1)}
        if all(size is None for size in ends.values()) and not self._has_files():
            return False
        _check_matches(self._folder, manifest.recipe, self._recipe)
        for file, size in ends.items():
            if size is None:
                raise DlioError(f"cannot find {paths[file]}: there is no such {backend.noun}.{remedy_for(manifest)}")
            if size != sizes[file] and not format_named(manifest.recipe.format).arrange:
                raise resized(paths[file], size, int(sizes[file]))
        return True

    def _hidden_by_train(self) -> Iterator[str]:
        """Yield the data files that a new train/ would hide from later runs: all but those of other datasets."""
        backend = self._backend

        def enters(folder: str) -> bool:
            parent, name = os.path.split(folder)
            described = (os.path.join(parent, names["valid"]) for names in (MANIFEST, MARKER))
            if name == "valid" and any(backend.size(path) is not None for path in described):
                return False
            return not backend.is_folder(f"{folder}/train")

        return filter(format_by_name, backend.paths_below(self._folder, enters))

    def _unfinished_files(self, marked: Recipe | None) -> list[str]:
        """Return the files of a marked dataset. Refuse any other file that is in the way."""
        backend = self._backend
        is_marked = self._named_by(marked)
        unfinished = []
        foreign = []
        for path in backend.paths_below(self._split_folder):
            if is_marked(path):
                unfinished.append(path)
            elif not os.path.basename(path).startswith("."):
                foreign.append(path)
                break
        if not unfinished and not foreign and not backend.is_folder(self._path("train")):
            foreign += islice(self._hidden_by_train(), 1)
        if (
            not unfinished
            and backend.size(self._split_folder) is not None
            and not backend.is_folder(self._split_folder)
        ):
            foreign.append(self._split_folder)
        if foreign:
            raise UsageError(
                f"{foreign[0]} is in the way: it is not part of a dataset that dlio generated. "
                "Choose another dataset.data_folder, or read the files there with workflow.generate_data=false."
            )
        return unfinished

    @contextmanager
    def _unless_busy(self) -> Iterator[None]:
        try:
            yield
        except LockedError as advice:
            message = f"another run is generating a dataset in {self._folder}. Wait for it to end. {advice}"
            raise UsageError(message.rstrip()) from None

    def _mark(self) -> None:
        note = json.loads(Manifest(self._recipe, 0).text()) | {"in_parts": self._in_parts}
        with self._unless_busy():
            self._lock.hold(json.dumps(note))
        self._marked = True

    def _clear(self, marked: Recipe, unfinished: list[str], *, in_parts: bool) -> None:
        """Remove what a killed run left. Its marker stays until then, since nothing else names its files."""
        log.info("Redoing the unfinished dataset in %s.", self._folder)
        if in_parts:
            whole = set(unfinished)
            try:
                self._backend.abandon_uploads(path for path in self._files(marked) if path not in whole)
            except DlioError as error:
                log.warning("%s The parts of the earlier run's unfinished uploads may still take up space.", error)
        self._backend.delete(unfinished)
        if format_named(marked.format).arrange:
            self._backend.remove_empty_folders(reversed(list(self._folders(marked, marked.num_files_train))))

    def claim(self, needed_bytes: int) -> Manifest | None:
        """Return the manifest of a whole dataset that matches. Or else clear the way for one, and mark it."""
        backend = self._backend
        recipe = self._recipe
        manifest = read_manifest(backend, recipe.split)
        if manifest and self._can_reuse(manifest):
            return manifest
        backend.check_writable(self._folder, "dataset.data_folder")
        with self._unless_busy():
            note = self._lock.take_over()  # An empty one was cut short before any file was made.
        marked = parse(note, self._marker_path).recipe if note else None
        unfinished = self._unfinished_files(marked)
        backend.check_writable(self._split_folder, "the folder for the files of dataset.data_folder")
        reclaimed = backend.allocated_bytes(unfinished)
        backend.check_space(self._folder, "the dataset", needed_bytes, recipe.num_files_train, reclaimed)
        if note and marked:
            self._clear(marked, unfinished, in_parts=bool(json.loads(note).get("in_parts")))
        largest_to_mean = 8 if recipe.record_length_bytes_stdev else 2
        self._in_parts = backend.uploads_in_parts(largest_to_mean * needed_bytes / recipe.num_files_train)
        self._new_folders = backend.make_folder(self._folder)
        try:
            self._mark()
        except DlioError:
            backend.remove_empty_folders(self._new_folders)
            raise
        if backend.size(self._manifest_path) is not None:
            if not manifest or self._has_files():  # Another run has begun and ended since this one looked.
                self._unmark()
                return self.claim(needed_bytes)
            backend.delete([self._manifest_path])  # It has outlived all of its files.
        self.ours = True
        paths = paths_of(backend, recipe)
        folders = len(paths) if format_named(recipe.format).arrange else recipe.num_subfolders_train or 1
        for folder in self._folders(recipe, min(len(paths), folders)):
            self._new_folders[:0] = backend.make_folder(folder)
        return None

    def _unmark(self) -> None:
        self._marked = False
        self._lock.remove()

    def is_marked_here(self) -> bool:
        """Return whether this rank sees the marker that another has made, and so the same folder."""
        return self._backend.size(self._marker_path) is not None

    def finish(self, file_bytes: int | list[int]) -> Manifest:
        """Write the manifest, which makes the dataset whole."""
        manifest = Manifest(self._recipe, file_bytes)
        if shard_list := self._shard_list_path(self._recipe):
            paths = paths_of(self._backend, self._recipe)
            names = (path.removeprefix(f"{self._split_folder}/") for path in paths)
            writer = format_named(self._recipe.format).writer(self._recipe)
            self._backend.put(shard_list, writer.shard_list(names, manifest.sizes(len(paths))))
        self._backend.put(self._manifest_path, manifest.text().encode())
        with suppress(DlioError):  # Beside a manifest, the marker means nothing.
            self._unmark()
        return manifest

    def release(self) -> None:
        """Let other runs have the folder."""
        self._lock.release()

    def remove(self) -> None:
        """Remove the files that this run generated, and the folders that it made if they are then empty."""
        backend = self._backend
        if not self._marked:
            with suppress(DlioError):  # A full disk has no room for a marker. The manifest then goes last.
                self._mark()
        if self._marked:
            backend.delete([self._manifest_path])
        backend.delete(self._files(self._recipe))
        if self._marked:
            self._unmark()
        else:
            backend.delete([self._manifest_path])
        backend.remove_empty_folders(self._new_folders)
        log.info("Removed the generated %ss from %s.", backend.noun, self._folder)
