"""The two files that describe a generated dataset: a marker while it is being made, and a manifest once it is whole."""

import json
import os
from dataclasses import MISSING, asdict, dataclass
from dataclasses import fields as fields_of
from pathlib import Path
from typing import Any

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import NumberedPaths, Paths
from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError, damaged, failed
from dlio.formats import format_named
from dlio.formats.recipe import Recipe, workload_key
from dlio.workload import load_workload
from dlio.workload.schema import completed

VERSION = 1
# By split. Each is a dataset of its own.
MANIFEST = {"train": "dlio-manifest.json", "valid": "dlio-manifest-valid.json"}
MARKER = {"train": "dlio-in-progress.json", "valid": "dlio-in-progress-valid.json"}
FILES_AT_ONCE = 1 << 12  # passes over all files take them in runs of this many, so memory stays flat


@dataclass(frozen=True)
class Manifest:
    recipe: Recipe
    file_bytes: int | list[int]  # one number where all files have the same size

    def sizes(self, count: int) -> Ints:
        """Return the sizes of the first `count` files."""
        sizes = self.file_bytes if isinstance(self.file_bytes, int) else self.file_bytes[:count]
        return np.broadcast_to(np.array(sizes, np.int64), count)

    def text(self) -> str:
        return json.dumps({"version": VERSION, "recipe": asdict(self.recipe), "file_bytes": self.file_bytes}) + "\n"


def parse(text: bytes, path: Path) -> Manifest:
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


def read_manifest(folder: Path, split: str) -> Manifest | None:
    path = folder / MANIFEST[split]
    try:
        return parse(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise failed("read", path, error) from None


def paths_of(folder: Path, recipe: Recipe, count: int | None = None) -> Paths:
    """Return the names of a recipe's files, or of the first `count`."""
    suffix = format_named(recipe.format).writer(recipe).suffix
    total = recipe.num_files_train
    return NumberedPaths(
        str(folder / recipe.split), recipe.file_prefix, suffix, total, recipe.num_subfolders_train, count or total
    )


def sizes_on_disk(paths: Paths, files: Ints) -> Ints:
    sizes = paths.sizes(files)
    for file, code in zip(files[sizes < 0], -sizes[sizes < 0], strict=True):
        raise failed("find", paths[file], OSError(code, os.strerror(code)))
    return sizes


def check_files(paths: Paths, manifest: Manifest, cluster: Cluster) -> None:
    """Refuse a generated dataset with a file that is missing or has another size. The ranks share the work."""
    expected = manifest.sizes(len(paths))
    for first in range(cluster.rank * FILES_AT_ONCE, len(paths), cluster.size * FILES_AT_ONCE):
        files = np.arange(first, min(first + FILES_AT_ONCE, len(paths)))
        with cluster.watchdog.doing(f"looking at the files from {paths[first]} on"):
            try:
                sizes = sizes_on_disk(paths, files)
            except DlioError as error:
                raise DlioError(
                    f"{error} {MANIFEST[manifest.recipe.split]} lists it: "
                    "restore it, or remove the dataset and make it again."
                ) from None
        cluster.check()
        for file in files[sizes != expected[files]]:
            size, wanted = int(sizes[file - first]), int(expected[file])
            raise damaged(paths[file], min(size, wanted), f"it has {size} bytes, and was generated with {wanted}")
    cluster.sync()
