"""The two files that describe a generated dataset: a marker while it is being made, and a manifest once it is whole."""

import json
import os
import re
from dataclasses import MISSING, asdict, dataclass, replace
from dataclasses import fields as fields_of
from pathlib import Path
from typing import Any

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import NumberedPaths, Paths
from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError, failed
from dlio.formats import format_named
from dlio.formats.recipe import Recipe, workload_key
from dlio.meters.mounts import most_small_bytes
from dlio.storage.store import Files, Store
from dlio.storage.versions import resized
from dlio.workload import load_workload
from dlio.workload.keys.storage import on_s3
from dlio.workload.schema import completed

VERSION = 1
# By split. Each is a dataset of its own.
MANIFEST = {"train": "dlio-manifest.json", "valid": "dlio-manifest-valid.json"}
MARKER = {"train": "dlio-in-progress.json", "valid": "dlio-in-progress-valid.json"}
NUMBER = re.compile(r"_(\d{1,18})_of_\d+\.[\w.]+$")  # in the name of a generated file
FILES_AT_ONCE = 1 << 12  # passes over all files take them in runs of this many, so memory stays flat


@dataclass(frozen=True)
class Manifest:
    recipe: Recipe
    file_bytes: int | list[int]  # one number where all files have the same size
    version: int = 0  # of one that was read from a bucket, as in `Found`
    read_at: float = 0

    def sizes(self, count: int) -> Ints:
        """Return the sizes of the first `count` files."""
        sizes = self.file_bytes if isinstance(self.file_bytes, int) else self.file_bytes[:count]
        return np.broadcast_to(np.array(sizes, np.int64), count)

    def text(self) -> str:
        return json.dumps({"version": VERSION, "recipe": asdict(self.recipe), "file_bytes": self.file_bytes}) + "\n"


def parse(text: bytes, path: str | Path) -> Manifest:
    """Read a manifest, or a marker, which is one whose sizes are 0."""
    try:
        stored: dict[str, Any] = json.loads(text)
        if stored["version"] != VERSION:
            raise DlioError(f"{path} has version {stored['version']}, and this dlio reads {VERSION}. Upgrade dlio.")
        fields = {"compress_ratio": 1, "dedup_ratio": 1} | stored["recipe"]
        # The same checks as for a workload: the recipe names the files that a later run may remove.
        # A field that a manifest lacks is one that came later, and is at its default.
        keys = {workload_key(field): value for field, value in fields.items() if field != "split"}
        keys |= {
            workload_key(field.name): fields[field.name] for field in fields_of(Recipe) if field.default is MISSING
        }
        split = "valid" if fields.get("split") == "valid" else "train"
        workload = completed(load_workload(None, keys), {"dataset.split": split})
        manifest = Manifest(Recipe.of(workload), stored["file_bytes"])
        manifest.sizes(manifest.recipe.num_files_train)
    except (ValueError, KeyError, TypeError, OverflowError, UsageError) as error:
        raise DlioError(
            f"{path} is damaged ({type(error).__name__}: {error}). Remove it to read the files as anyone's dataset."
        ) from None
    return manifest


def read_manifest(folder: str | Path, split: str, store: Store | None = None) -> Manifest | None:
    path = os.path.join(folder, MANIFEST[split])
    found = (store or Files()).find(path)
    return replace(parse(found.data, path), version=found.version, read_at=found.read_at) if found else None


def paths_of(folder: str | Path, recipe: Recipe, count: int | None = None) -> Paths:
    """Return the names of a recipe's files, or of the first `count`."""
    suffix = format_named(recipe.format).writer(recipe).suffix
    total = recipe.num_files_train
    split = f"{folder}/{recipe.split}" if on_s3(str(folder)) else str(Path(folder, recipe.split))
    return NumberedPaths(split, recipe.file_prefix, suffix, total, recipe.num_subfolders_train, count or total)


def sizes_on_disk(paths: Paths, files: Ints) -> Ints:
    sizes = paths.sizes(files)
    for file, code in zip(files[sizes < 0], -sizes[sizes < 0], strict=True):
        raise failed("find", paths[file], OSError(code, os.strerror(code)))
    return sizes


def remedy_for(manifest: Manifest) -> str:
    """Return the sentence that follows the news of a missing file."""
    return f" {MANIFEST[manifest.recipe.split]} lists it: restore it, or remove the dataset and make it again."


def check_files(folder: str, manifest: Manifest, count: int, cluster: Cluster, store: Store) -> None:
    """Refuse a generated dataset if one of its first `count` files is missing or has another size.

    Objects are not looked at. The answer to each GET gives an object's size, so they are checked as they are read.
    So are small files on a network mount, whose client may fetch a file whole for a stat.
    """
    if on_s3(folder):
        return
    recipe = manifest.recipe
    paths = paths_of(folder, recipe, count)
    expected = manifest.sizes(count)

    small_bytes = most_small_bytes(os.path.join(folder, recipe.split))
    for first in range(cluster.rank * FILES_AT_ONCE, count, cluster.size * FILES_AT_ONCE):
        with cluster.watchdog.doing(f"looking at the files from {paths[first]} on"):
            files = first + np.flatnonzero(expected[first : first + FILES_AT_ONCE] > (small_bytes or -1))
            try:
                sizes = sizes_on_disk(paths, files)
            except DlioError as error:
                raise DlioError(f"{error}{remedy_for(manifest)}") from None
        cluster.check()
        for wrong in np.flatnonzero(sizes != expected[files]).tolist():
            raise resized(paths[files[wrong]], int(sizes[wrong]), int(expected[files[wrong]]))
    cluster.sync()
