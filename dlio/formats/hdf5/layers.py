"""Reads chunks that hold several samples, where those are wanted in order.

A *layer* is the chunks that one sample crosses. Batches seldom end where layers do, so a layer is kept from its first
sample to its last, as a row group is. Otherwise each window that has a part of it would read it again.
"""

import numpy as np

from dlio._native.columns import AT, FILE, LENGTH, OFFSET, ROW, SAMPLE, Ints, table
from dlio._native.rows import Rows, interleaved
from dlio.errors import CorruptDataError
from dlio.formats.base import WIDEST_GAP_BYTES, DecodeTask, GroupedFile, GroupedIndex, GroupTask
from dlio.formats.hdf5 import runs
from dlio.formats.hdf5.chunked import Hdf5Index, geometry_at, runs_of
from dlio.workload.loader_settings import LoaderSettings

# Small layers are kept in groups of about this size, because a group costs some Python.
_GROUP_BYTES = 2 << 20
_VERY_MANY_LAYERS = 50  # in a group. A window holds two groups or more.
_FEWEST_GROUPS = 64  # in a dataset, so that all threads and ranks have some


def layers_a_group(layer_bytes: float, dataset_bytes: float) -> int:
    """Return how many layers are read and kept together. Both sizes are decoded ones."""
    return max(1, int(min(_GROUP_BYTES, dataset_bytes / _FEWEST_GROUPS) / layer_bytes))


def are_worth_keeping(index: Hdf5Index) -> bool:
    """Return whether samples share chunks, and keeping those would save more than it costs.

    Keeping small layers took a fifth longer than reading them with their windows. Where a window holds very many, the
    one that it shares adds hardly any bytes. A stream's requests are those of the groups in any case.
    """
    if index.samples_per_chunk == 1 or index.count_each == 1:
        return False
    size = index.total(lambda layout: layout.count * layout.record_bytes)
    return index.streams or layers_a_group(index.samples_per_chunk * size / index.samples, size) < _VERY_MANY_LAYERS


class _Layers(GroupedFile):
    """The groups of layers of one file."""

    def __init__(self, index: "LayerIndex", file: int) -> None:
        layout = index.layout(file)
        self._index = index
        self._file = file
        self._layout = layout
        own = runs_of(layout)
        ends = np.append(own[1:, runs.FIRST], layout.count)
        rows = np.concatenate([*map(self._first_rows_in, own, ends.tolist()), [layout.count]])
        self.first_rows = rows
        self.bounds = rows * layout.decoded_bytes if layout.bounds is None else layout.bounds[rows]
        self.known_damage = {}

    def _first_rows_in(self, run: Ints, end: int) -> Ints:
        """Return the samples at which the groups of one run begin."""
        first = int(run[runs.FIRST])
        start = max(0, int(run[runs.START]))
        step = max(1, int(run[runs.STEP]))
        geometry = geometry_at(self._layout, run[runs.GEOMETRY])
        chunk_depth, _, _, is_read_whole = geometry.figures(streams=self._index.streams)
        depth = chunk_depth if is_read_whole else 1
        depth *= self._index.layers_a_group(depth * geometry.sample_bytes)
        later_rows = np.arange(depth - start % depth, (end - first - 1) * step + 1, depth)
        return np.unique(np.append(first, first - (-later_rows // step)))

    def _located(self, groups: range) -> tuple[Ints, Ints, Ints]:
        """Return the samples of some groups, their pieces, and the number of the request for each piece."""
        first_rows = self.first_rows[groups.start : groups.stop + 1]
        samples = table(int(first_rows[-1] - first_rows[0]))
        samples[:, FILE] = self._file
        samples[:, ROW] = np.arange(first_rows[0], first_rows[-1])
        pieces = self._index.by_samples.locate(samples)
        if not self._index.streams:
            return samples, pieces, np.arange(len(pieces))
        gaps = pieces[1:, OFFSET] - pieces[:-1, OFFSET] - pieces[:-1, LENGTH]
        group_numbers = first_rows.searchsorted(first_rows[0] + pieces[:, SAMPLE], "right")
        is_apart = (gaps < 0) | (gaps > WIDEST_GAP_BYTES) | (np.diff(pieces[:, FILE]) != 0)
        return samples, pieces, np.append(0, np.cumsum(is_apart | (np.diff(group_numbers) != 0)))

    def requests(self, groups: range) -> Ints:
        _, pieces, numbers = self._located(groups)
        firsts = pieces[np.diff(numbers, prepend=-1) != 0]
        lasts = pieces[np.diff(numbers, append=-1) != 0]
        requests = table(len(firsts))
        requests[:, FILE] = firsts[:, FILE]
        requests[:, OFFSET] = firsts[:, OFFSET]
        requests[:, LENGTH] = lasts[:, OFFSET] + lasts[:, LENGTH] - firsts[:, OFFSET]
        requests[:, AT] = np.cumsum(requests[:, LENGTH]) - requests[:, LENGTH]
        return requests

    def decode(self, task: GroupTask) -> list[Rows]:
        samples, pieces, numbers = self._located(task.groups)
        pieces[:, AT] = pieces[:, OFFSET] + (task.requests[:, AT] - task.requests[:, OFFSET])[numbers]
        bounds = np.append(0, np.cumsum(samples[:, LENGTH]))
        samples[:, AT] = bounds[:-1]
        job = DecodeTask(samples, pieces, task.raw, task.take(int(bounds[-1])))
        try:
            self._index.by_samples.decode(job)
        except CorruptDataError as error:
            raise self._index.blame(job, error) from None
        layout = self._layout
        extent = layout.decoded_bytes if layout.bounds is None else bounds
        rows = interleaved(len(samples), [(job.out, extent)], len(job.out), layout.dtype.alignment, task.take)
        assert rows
        return [rows]


class LayerIndex(Hdf5Index, GroupedIndex):
    """`by_samples` is the index that reads a layer for each of its samples. It finds and decodes the chunks."""

    def __init__(self, by_samples: Hdf5Index, settings: LoaderSettings) -> None:
        super().__init__(by_samples.paths, by_samples.file_bytes, by_samples.layouts, settings)
        self.by_samples = by_samples
        self._skips_damage = settings.reader.on_error == "skip"
        self._decoded_total = self.total(lambda layout: layout.count * layout.record_bytes)
        depth = by_samples.samples_per_chunk
        self.samples_per_chunk = depth * self.layers_a_group(depth * self.stored_bytes())
        # Offsets count through the decoded samples.
        self._starts = np.broadcast_to(np.int64(0), len(self.paths))
        self._strides = self.column("decoded_bytes")
        self._layers: dict[int, _Layers] = {}

    def layers_a_group(self, layer_bytes: float) -> int:
        """A damaged group is skipped whole, so it is then a single layer."""
        return 1 if self._skips_damage else layers_a_group(layer_bytes, self._decoded_total)

    def stored_bytes(self) -> float:
        return self._decoded_total / self.samples

    def own_bytes(self) -> float:
        return self.by_samples.own_bytes()

    def groups_of(self, file: int) -> GroupedFile:
        if file not in self._layers:
            self._layers[file] = _Layers(self, file)
        return self._layers[file]
