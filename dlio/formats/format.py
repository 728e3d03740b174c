"""What a format provides: a scan that gives a file's layout, an index over layouts, and a writer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.errors import UsageError
from dlio.formats.base import FileLayout, Index, Layouts
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings


class Description(NamedTuple):
    """What `dlio inspect` says about a file."""

    layout: str
    compression: str = "none"
    key: str | None = None
    keys: tuple[str, ...] = ()
    chunk: tuple[int, ...] = ()
    generating: Mapping[str, Any] = {}  # more `dataset` keys, for a workload that imitates it


class ShardList(NamedTuple):
    """A file that lists the data files in and below its folder, as MDS's index.json does."""

    name: str
    # Parses the file, given its bytes and its path. A shard has a name for each form that it may be in.
    shards: Callable[[bytes, str], list[tuple[str, ...]]]


class StoreFiles(NamedTuple):
    """Every file of a dataset whose format keeps its data in folders, as Zarr does."""

    paths: Paths
    sizes: Ints
    # Returns what a function makes of each of some files, in their order. Ranks and threads share the work.
    scan: Callable[[Ints, Callable[[MeteredFile], FileLayout]], Layouts]
    # Lists a folder again, and returns its files that are not among `paths`. Every rank calls these two.
    left_out: Callable[[str], list[str]]
    skips_damage: bool  # whether a damaged file is left for the reading to pass over, and does not end the indexing


class Arrangement(NamedTuple):
    """A new `order` for the files of stores. The first ones stand for the samples, and have the `layouts`."""

    order: Ints
    layouts: list[FileLayout]


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A file format. Each format's module has one, named `FORMAT`.

    `scan` finds the samples of one file. For a generated file it also gets the recipe, which may spare it reading.
    `index` combines the layouts of all files, `writer` generates files, and `describe` serves `dlio inspect`.
    """

    title: str
    access: str  # the default of reader.access: "stream" or "indexed", as the format's usual loader reads it
    compressions: tuple[str, ...]
    scan: Callable[[MeteredFile, DatasetKeys, Recipe | None], FileLayout]
    index: Callable[[Paths, Ints, Layouts, LoaderSettings], Index]
    writer: Callable[[Recipe], Writer]
    describe: Callable[[MeteredFile, FileLayout, DatasetKeys], Description]
    # Whether the same piece holds every key of a sample, as a record does. It is then read once for all of them.
    keys_share_pieces: bool = field(default=False, kw_only=True)
    links_files: bool = field(default=False, kw_only=True)  # whether its layouts may have `linked_files`
    companions: tuple[str, ...] = ()  # files that lie beside each data file, named by adding these to its name
    # Gives the path of another file on which a data file's layout depends, where that is not one of the `companions`.
    index_file: Callable[[str], str] | None = field(default=None, kw_only=True)
    shard_list: ShardList | None = field(default=None, kw_only=True)
    # For a format whose data is a folder of files, this takes the place of `scan`. Every rank calls it.
    arrange: Callable[[StoreFiles, DatasetKeys], Arrangement] | None = field(default=None, kw_only=True)
    # Whether it is enough to scan one file, whoever wrote the files and whatever their sizes.
    scans_one: Callable[[DatasetKeys], bool] = lambda _: False

    def check_compression(self, compression: str) -> None:
        """Refuse a compression that this format lacks."""
        if compression not in ("none", *self.compressions):
            raise UsageError(
                f"{self.title} has no {compression} compression. "
                f"Set dataset.compression (-co) to one of: none, {', '.join(self.compressions)}."
            )
