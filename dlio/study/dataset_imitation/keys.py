"""Builds an imitation whose parts are meant to have given costs."""

import functools
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from dlio.dataset.discovery import Dataset
from dlio.formats.base import Index
from dlio.study.dataset_imitation.counts import Requests, choose_counts
from dlio.study.dataset_imitation.epoch_cost import Cost, epoch_costs, sizes_read_whole
from dlio.study.dataset_imitation.fitting import fit
from dlio.study.dataset_imitation.original import Original
from dlio.study.dataset_imitation.samples import like_samples
from dlio.study.dataset_imitation.streamed_requests import with_breaks
from dlio.study.dataset_imitation.tables import group_requests, imitate_table
from dlio.workload import Parameters
from dlio.workload.keys import completed
from dlio.workload.keys.dataset import NUMPY_FORMATS, TABLES, ExtraArray

_MOST_PATHS_FOR_FOLDERS = 10**5


@dataclass(frozen=True)
class Subject:
    """The dataset to imitate, as its settings read it. It has an original for each key with requests of its own.

    A *part* is one such key, or all keys of a table.
    """

    dataset: Dataset
    originals: list[Original]

    @property
    def format(self) -> str:
        return self.originals[0].format

    @property
    def index(self) -> Index:
        return self.originals[0].index

    @property
    def streams(self) -> bool:
        return self.dataset.settings.reader.access == "stream"

    def by_part(self, costs: list[Cost]) -> list[Cost]:
        """Return the cost of each part, from those of the keys."""
        return [Cost.total(costs)] if self.format in TABLES else costs

    @functools.cached_property
    def costs(self) -> list[Cost]:
        is_scattered = self.dataset.settings.reader.is_scattered
        indexes = [original.index for original in self.originals] if is_scattered else None
        return self.by_part(epoch_costs(self.dataset, indexes))

    @functools.cached_property
    def shuffled(self) -> "Subject | None":
        """The same under shuffled `indexed` access, if it is HDF5 that costs more then."""
        orders_differ = any(one.index.by_library or one.index.samples_per_chunk > 1 for one in self.originals)
        if self.format != "hdf5" or self.streams or not orders_differ:
            return None
        settings = completed(self.dataset.settings, {"reader.sample_shuffle": "seed"})
        return Subject(replace(self.dataset, settings=settings), self.originals)

    def joins_pieces(self, part: int) -> bool:
        """Return whether the requests for a part depend on which of its pieces lie end to end."""
        original = self.originals[part]
        index = original.index
        chunks_are_files = self.format == "zarr" and "shard_samples" not in original.description.generating
        has_ranges = not (index.stream_compressed or index.by_library or chunks_are_files)
        return self.streams and has_ranges and index.count_each != 1 and sizes_read_whole(index) is None

    def requests_by_counts(self, part: int) -> Requests | None:
        """Return the requests for a part, if they are blocks, groups or chunks, of which a file's last is short."""
        if self.format in TABLES:
            return group_requests([original.index for original in self.originals])
        return None if self.joins_pieces(part) else self.originals[part].requests


class Imitation(NamedTuple):
    """`parts` has the keys of each part as if it were alone."""

    parts: list[Parameters]
    fitted_bytes: list[float]  # for a sample of each part, without the gaps that `stream` reads through
    is_free: bool = False  # whether it has a chunk for each request, and not the original's layout

    @property
    def counts(self) -> tuple[int, int]:
        return self.parts[0]["num_files_train"], self.parts[0]["num_samples_per_file"]

    def with_counts(self, files: int, rows: int) -> "Imitation":
        counts = {"num_files_train": files, "num_samples_per_file": rows}
        return self._replace(parts=[part | counts for part in self.parts])

    @property
    def keys(self) -> Parameters:
        keys, *extras = self.parts
        if not extras:
            return keys
        names = [f"array{number}" for number in range(1, len(self.parts))]
        arrays = [
            {"name": name} | {key: value for key, value in extra.items() if key in ExtraArray.declared}
            for name, extra in zip(names, extras, strict=True)
        ]
        return keys | {"extra_arrays": arrays, "key": ["x" if keys["format"] == "npz" else "records", *names]}


def count_keys(subject: Subject, files: int, rows: int) -> Parameters:
    """Return the keys for the format, and for the counts of files, samples and folders."""
    index = subject.index
    keys: Parameters = {"format": subject.format, "num_files_train": files, "num_samples_per_file": rows}
    folders = {os.path.dirname(index.paths[file]) for file in range(min(len(index.paths), _MOST_PATHS_FOR_FOLDERS))}
    if len(folders) > 1:
        keys["num_subfolders_train"] = len(folders)
    if subject.format in NUMPY_FORMATS and index.by_library:
        keys["fortran_order"] = True
    return keys


def like_imitation(subject: Subject, aims: list[Cost]) -> Imitation:
    """Return an imitation with the original's own layout."""
    requests = [found for part in range(len(aims)) if (found := subject.requests_by_counts(part))]
    mix = None if subject.streams else subject.originals[0].chunk_mix
    shuffled = mix.shuffled() if mix else ()
    files, rows = choose_counts(subject.index, requests, shuffled, joins_samples=subject.joins_pieces(0))
    counts = count_keys(subject, files, rows)
    samples = files * rows
    parts = []
    fitted_bytes = []
    for part, aim in enumerate(aims):
        target = max(1, aim.bytes)
        if subject.format in TABLES:
            indexes = [original.index for original in subject.originals]
            keys, excess = imitate_table(indexes, counts, target / samples, aim.over(subject.costs[0]).requests)
        else:
            keys, excess = fit(like_samples(subject.originals[part], counts), target)
        if subject.joins_pieces(part):
            keys = with_breaks(subject.dataset, keys, aim.requests, Cost.total(aims).bytes / samples)
        parts.append(keys)
        fitted_bytes.append(excess * target / samples)
    return Imitation(parts, fitted_bytes)
