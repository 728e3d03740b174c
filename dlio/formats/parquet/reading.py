"""Parquet's index. Offsets are into a file's decoded rows, as if they lay end to end."""

import numpy as np

from dlio._native.columns import AT, FILE, ID, LENGTH, ROW, Bytes, Ints
from dlio._native.parquet import Rows
from dlio._native.paths import Paths
from dlio.errors import DlioError
from dlio.formats.base import DecodeTask, GroupedIndex, Layouts, differs, first_difference
from dlio.formats.parquet.groups import Groups
from dlio.formats.parquet.writing import columns_in, generated_rows
from dlio.formats.recipe import Recipe
from dlio.workload.loader_settings import LoaderSettings


class ParquetIndex(GroupedIndex):
    """The index of Parquet files, which are read and decoded one row group at a time."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self.samples_per_chunk = max(layout.detail.most_rows if layout.count else 1 for layout in layouts)
        self._chunk_bytes = self.total(lambda layout: layout.detail.chunk_bytes if layout.count else 0)
        self.read_share = self._chunk_bytes / int(file_bytes.sum())

    def own_bytes(self) -> float:
        return self._chunk_bytes / self.samples

    def _groups(self, file: int) -> Groups:
        groups: Groups = self.layout(file).detail
        return groups

    def group_bounds(self, file: int) -> Ints:
        layout = self.layout(file)
        rows: Ints = layout.detail.first_rows
        return rows * layout.stride if layout.bounds is None else layout.bounds[rows]

    def group_requests(self, file: int, group: int) -> Ints:
        return self._groups(file).requests(file, group)

    def decode_group(self, file: int, group: int, requests: Ints, raw: Bytes) -> Rows:
        return self._groups(file).rows(self.paths[file], group, requests, raw, verify=self.verify)

    def decode_generated(self, job: DecodeTask, recipe: Recipe) -> None:
        self.decode(job)
        breaks = (np.diff(job.samples[:, ID]) != 1) | (np.diff(job.samples[:, FILE]) != 0)
        breaks |= np.diff(job.samples[:, AT]) != job.samples[:-1, LENGTH]
        for run in np.split(job.samples, np.flatnonzero(breaks) + 1):
            file, at, row = run[0, [FILE, AT, ROW]].tolist()
            names = {leaf.name for leaf in self._groups(file).leaves}
            generated = generated_rows(recipe, file, range(row, row + len(run)))
            kept = [
                (column, data)
                for column, data in zip(columns_in(recipe, file), generated, strict=True)
                if column.name in names
            ]
            wanted = np.concatenate([data for _, data in kept], axis=1)
            if found := first_difference(job.out[at : at + wanted.size], wanted.reshape(-1)):
                sample, within = divmod(found[0], wanted.shape[1])
                ends = np.cumsum([column.row_bytes for column, _ in kept])
                name = kept[np.searchsorted(ends, within, "right")][0].name
                raise DlioError(
                    f"{self.paths[file]} is corrupt: byte {within} of its sample {row + sample}, in the column {name}, "
                    f"{differs(*found[1:])}. Restore the file or make it again."
                )
