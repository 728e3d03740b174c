"""The prefix that a dataset is generated under. It keeps the promises of a folder's `Site`, with no lock to take.

The marker names its owner, who writes it again every few seconds. One with no owner, or stale, may be taken over.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress

from dlio._native.columns import Ints
from dlio.dataset.listing import format_by_name
from dlio.dataset.manifest import MANIFEST, MARKER, Manifest, parse, paths_of, read_manifest, remedy_for
from dlio.dataset.object_tree import is_hidden
from dlio.dataset.site import busy, check_matches, in_the_way, named_by
from dlio.errors import DlioError, UsageError
from dlio.formats import format_named
from dlio.formats.recipe import Recipe
from dlio.meters.progress import log
from dlio.storage.leases import has_ended, this_process
from dlio.storage.s3.bucket import Bucket
from dlio.storage.s3.upload import PART_BYTES
from dlio.storage.versions import resized

_BEAT_SECONDS = 10
_STALE_SECONDS = 60


class ObjectSite:
    """One rank holds this, from `claim` until the dataset is whole or removed."""

    def __init__(self, bucket: Bucket, folder: str, recipe: Recipe) -> None:
        self._bucket = bucket
        self._folder = folder
        self._recipe = recipe
        self._manifest_path, self._marker_path = (f"{folder}/{names[recipe.split]}" for names in (MANIFEST, MARKER))
        self._owner = this_process() | {"run": os.urandom(8).hex()}
        self.ours = False  # whether this run began to write the objects
        self._in_parts = False
        self._beating: threading.Thread | None = None
        self._released = threading.Event()

    def _marker(self, *, owned: bool) -> bytes:
        more = {"owner": self._owner if owned else None, "in_parts": self._in_parts}
        return json.dumps(json.loads(Manifest(self._recipe, 0).text()) | more).encode()

    def _files(self, recipe: Recipe) -> Iterator[str]:
        suffixes = ("", *format_named(recipe.format).companions)
        return (path + suffix for path in paths_of(self._folder, recipe) for suffix in suffixes)

    def _objects(self, split: str) -> Iterator[str]:
        folder = f"{self._folder}/{split}"
        return (entry.path for entry in self._bucket.entries(folder) if not is_hidden(entry.path, folder))

    def _has_objects(self, manifest: Manifest) -> bool:
        """Return whether a manifest has not outlived its objects. The first and the last stand for all of them."""
        paths = paths_of(self._folder, manifest.recipe)
        sizes = manifest.sizes(len(paths))
        ends = {file: self._bucket.size(paths[file]) for file in (0, len(paths) - 1)}
        if all(size is None for size in ends.values()) and not any(self._objects(self._recipe.split)):
            return False
        check_matches(self._folder, manifest.recipe, self._recipe)
        for file, size in ends.items():
            if size is None:
                raise DlioError(f"cannot find {paths[file]}: there is no such object.{remedy_for(manifest)}")
            if size != sizes[file]:
                raise resized(paths[file], size, int(sizes[file]))
        return True

    def _hidden_by_train(self) -> Iterator[str]:
        """Yield the data files that a new train/ would hide from later runs: all but those of other datasets."""
        folder = self._folder
        bucket = self._bucket
        own_valid = any(bucket.entry(f"{folder}/{names['valid']}") for names in (MANIFEST, MARKER))
        for path, _, _ in bucket.entries(folder):
            first, *inner = path[len(folder) + 1 :].split("/")
            apart = is_hidden(path, folder) or (first == "valid" and own_valid) or {"train", "valid"} & set(inner[:-1])
            if not apart and format_by_name(path):
                yield path

    def _unfinished(self, marked: Recipe | None) -> list[str]:
        """Return the objects of a marked dataset. Refuse any other that is in the way."""
        found = []
        is_marked = named_by(self._folder, marked)
        for path in self._objects(self._recipe.split):
            if is_marked(path):
                found.append(path)
            elif not os.path.basename(path).startswith("."):
                raise in_the_way(path)
        if not found and not any(self._objects("train")):
            for path in self._hidden_by_train():
                raise in_the_way(path)
        return found

    def _drop_parts(self, recipe: Recipe, whole: set[str]) -> None:
        try:
            self._bucket.abandon(path for path in self._files(recipe) if path not in whole)
        except DlioError as error:
            log.warning("%s The parts of the earlier run's unfinished uploads may still take up space.", error)

    def claim(self, needed_bytes: int) -> Manifest | None:
        """Return the manifest of a whole dataset that matches. Or else clear the way for one, and mark it."""
        bucket = self._bucket
        folder = self._folder
        recipe = self._recipe
        manifest = read_manifest(folder, recipe.split, bucket)
        if manifest and self._has_objects(manifest):
            return manifest
        text = bucket.get(self._marker_path)
        marked = parse(text, self._marker_path).recipe if text else None
        earlier = json.loads(text) if text else {}
        owner = earlier.get("owner")
        if isinstance(owner, dict) and not has_ended(owner) and bucket.age_seconds(self._marker_path) < _STALE_SECONDS:
            raise UsageError(f"{busy(folder)} If it was killed, try again in {_STALE_SECONDS} s.")
        unfinished = self._unfinished(marked)
        largest = 2 * needed_bytes / recipe.num_files_train * (1 + 3 * bool(recipe.record_length_bytes_stdev))
        self._in_parts = largest > (bucket.options.part_bytes or PART_BYTES)
        if marked:  # its marker stays until its objects are gone, as nothing else names them
            log.info("Redoing the unfinished dataset in %s.", folder)
            if earlier.get("in_parts"):
                self._drop_parts(marked, set(unfinished))
            bucket.delete(unfinished)
        if not bucket.put(self._marker_path, self._marker(owned=True), replace=text is not None):
            raise busy(folder)
        self._beating = threading.Thread(target=self._beat, name="dlio-marker", daemon=True)
        self._beating.start()
        if manifest:  # one that has outlived all of its files
            bucket.delete([self._manifest_path])
        elif bucket.entry(self._manifest_path):  # another run has begun and ended since we looked
            self._stop_beating()
            bucket.delete([self._marker_path])
            return self.claim(needed_bytes)
        self.ours = True
        return None

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(DlioError):  # the writers will meet the same fault, and report it
                self._bucket.put(self._marker_path, self._marker(owned=True))

    def _stop_beating(self) -> bool:
        """Return whether the marker was ours."""
        thread = self._beating
        self._beating = None
        self._released.set()
        while thread and thread.is_alive():
            self._bucket.client.interrupt()
            thread.join(0.05)
        self._released.clear()
        return thread is not None

    def finish(self, sizes: Ints) -> Manifest:
        """Write the manifest of objects of these sizes, which makes the dataset whole."""
        manifest = Manifest(self._recipe, int(sizes[0]) if (sizes == sizes[0]).all() else sizes.tolist())
        self._bucket.put(self._manifest_path, manifest.text().encode())
        self._stop_beating()
        with suppress(DlioError):  # beside a manifest it means nothing
            self._bucket.delete([self._marker_path])
        return manifest

    def release(self) -> None:
        """Let other runs have the prefix."""
        if self._stop_beating():
            with suppress(DlioError), self._bucket.hurried():  # or else it goes stale
                self._bucket.put(self._marker_path, self._marker(owned=False))

    def remove(self) -> None:
        """Remove the objects that this run generated."""
        self._stop_beating()
        self._bucket.put(self._marker_path, self._marker(owned=False))
        self._bucket.delete([self._manifest_path])  # from here on it is not whole
        self._bucket.delete(self._files(self._recipe))
        self._bucket.delete([self._marker_path])
        log.info("Removed the generated objects from %s.", self._folder)
