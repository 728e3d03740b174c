"""The two files that describe a generated dataset: a marker while it is being made, and a manifest once it is whole."""

import json
import os
import re
from dataclasses import MISSING, asdict, dataclass, replace
from dataclasses import fields as fields_of
from typing import Any

import numpy as np
from pydantic_core import ValidationError

from dlio._native.columns import Ints
from dlio._native.paths import NumberedPaths, Paths
from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError, resized
from dlio.formats import format_named
from dlio.formats.recipe import LATER_DEFAULTS, Recipe
from dlio.storage.backend import Backend
from dlio.storage.catalog import FILES_AT_ONCE
from dlio.storage.entries import SmallFile
from dlio.workload.keys.dataset import DatasetKeys, ExtraArray
from dlio.workload.keys.train import TrainKeys

VERSION = 1
# By split. Each is a dataset of its own.
MANIFEST = {"train": "dlio-manifest.json", "valid": "dlio-manifest-valid.json"}
MARKER = {"train": "dlio-in-progress.json", "valid": "dlio-in-progress-valid.json"}
_NUMBER = re.compile(r"_(\d{1,18})_of_\d+\.(zarr/(\w+/)?)?[\w.]+$")  # in the name of a generated file, or of its store
_NOT_STORED = SmallFile(b"")
_PARQUET_FIELDS = ("columns", "row_group_size")


@dataclass(frozen=True)
class Manifest:
    """What a generated dataset was made from, and how large its files are."""

    recipe: Recipe
    file_bytes: int | list[int]  # one number where all files have the same size. A store counts as one file.
    source: SmallFile = _NOT_STORED  # the file that it was read from

    def sizes(self, count: int) -> Ints:
        """Return the sizes of the first `count` files."""
        sizes = self.file_bytes if isinstance(self.file_bytes, int) else self.file_bytes[:count]
        return np.broadcast_to(np.array(sizes, np.int64), count)

    def text(self) -> str:
        recipe = asdict(
            self.recipe, dict_factory=lambda items: dict(item for item in items if item not in LATER_DEFAULTS)
        )
        stored = {"version": VERSION, "recipe": recipe, "file_bytes": self.file_bytes}
        return json.dumps(stored, default=ExtraArray.to_json) + "\n"


def parse(text: bytes, path: str) -> Manifest:
    """Read a manifest, or a marker, which is one whose sizes are 0."""
    try:
        stored: dict[str, Any] = json.loads(text)
        if stored["version"] != VERSION:
            raise DlioError(f"{path} has version {stored['version']}, and this dlio reads {VERSION}. Upgrade dlio.")
        fields = {"compress_ratio": 1, "dedup_ratio": 1} | stored["recipe"]
        # The same checks as for a workload, since the recipe names the files that a later run may remove.
        # A field that a manifest lacks is one that came later, and is at its default.
        fields |= {field.name: fields[field.name] for field in fields_of(Recipe) if field.default is MISSING}
        seed = TrainKeys.validated({"seed": fields.pop("seed")}).seed
        parquet = {name: fields.pop(f"parquet_{name}") for name in _PARQUET_FIELDS if f"parquet_{name}" in fields}
        role = fields.pop("split", "train")
        keys = DatasetKeys.validated(fields | {"parquet": parquet, "role": role})
        manifest = Manifest(Recipe.of(keys, seed), stored["file_bytes"])
        manifest.sizes(manifest.recipe.num_files_train)
    except (ValueError, KeyError, TypeError, OverflowError, UsageError) as error:
        cause = "a value is not valid" if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
        raise DlioError(f"{path} is damaged ({cause}). Remove it to read the files as anyone's dataset.") from None
    return manifest


def read_manifest(backend: Backend, split: str) -> Manifest | None:
    """Return the manifest of one split in the backend's place, if there is one."""
    path = os.path.join(backend.place, MANIFEST[split])
    found = backend.find(path)
    return replace(parse(found.data, path), source=found) if found else None


def paths_of(backend: Backend, recipe: Recipe, count: int | None = None) -> Paths:
    """Return the paths of a recipe's files in the backend's place, or those of the first `count`."""
    suffix = format_named(recipe.format).writer(recipe).suffix
    total = recipe.num_files_train
    folder = backend.normalised(os.path.join(backend.place, recipe.split))
    return NumberedPaths(folder, recipe.file_prefix, suffix, total, recipe.num_subfolders_train, count or total)


def number_of(path: str) -> int | None:
    """Return the number that a path has among generated files, if it is named like one."""
    found = _NUMBER.search(path)
    return int(found[1]) if found else None


def remedy_for(manifest: Manifest) -> str:
    """Return the sentence that follows the news of a missing file."""
    return f" {MANIFEST[manifest.recipe.split]} lists it: restore it, or remove the dataset and make it again."


def check_files(backend: Backend, manifest: Manifest, count: int, cluster: Cluster) -> None:
    """Refuse a generated dataset if one of its first `count` files is missing or has another size.

    Every rank calls this. Files that the store would rather not be asked about are checked as they are read.
    """
    paths = paths_of(backend, manifest.recipe, count)
    expected = manifest.sizes(count)
    catalog = backend.catalog(cluster.check)
    for first in range(cluster.rank * FILES_AT_ONCE, count, cluster.size * FILES_AT_ONCE):
        files = np.arange(first, min(first + FILES_AT_ONCE, count))
        with cluster.watchdog.doing(f"looking at the files from {paths[first]} on"):
            try:
                files, sizes = catalog.sizes_worth_checking(paths, files, expected[files])
            except DlioError as error:
                raise DlioError(f"{error}{remedy_for(manifest)}") from None
        cluster.check()
        for wrong in np.flatnonzero(sizes != expected[files]).tolist():
            raise resized(paths[files[wrong]], int(sizes[wrong]), int(expected[files[wrong]]))
    cluster.sync()


def check_some_files(backend: Backend, manifest: Manifest, count: int, interval: int, cluster: Cluster) -> None:
    """Ask for the last of `count` files and every `interval`th, even where `check_files` leaves them to the reads.

    Every rank calls this, and asks for its share.
    """
    paths = paths_of(backend, manifest.recipe, count)
    expected = manifest.sizes(count)
    chosen = np.union1d(np.arange(0, count, interval), [count - 1])
    for file in chosen[cluster.rank :: cluster.size].tolist():
        with cluster.watchdog.doing(f"looking at {paths[file]}"):
            size = backend.size(paths[file])
        if size is None:
            raise DlioError(f"{paths[file]} is missing.{remedy_for(manifest)}")
        if size != expected[file]:
            raise resized(paths[file], size, int(expected[file]))
        cluster.check()
    cluster.sync()
