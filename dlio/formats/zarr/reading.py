"""Zarr's indexes. A sample belongs to the file of its array's metadata, and its pieces lie in the files of chunks."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from os.path import dirname
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dlio._native.columns import AT, FILE, FLAGS, LENGTH, OFFSET, ONCE, ROW, SAMPLE, Bytes, Ints, table
from dlio._native.paths import Paths
from dlio._native.rows import Rows, interleaved
from dlio.errors import CorruptDataError, DlioError, damaged
from dlio.formats.base import DecodeTask, FileLayout, GroupedFile, GroupedIndex, GroupTask, Index, Layouts, differs
from dlio.formats.format import Description
from dlio.formats.pairing import SeriesMember
from dlio.formats.recipe import Recipe
from dlio.formats.zarr.decoding import COMPRESSORS, decoder_for, wrong_size
from dlio.formats.zarr.scanning import ABSENT, StoredArray
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_Slices = tuple[slice, ...]


def _tile_shape(stored: StoredArray) -> tuple[int, ...]:
    """Return the shape of one sample's part of a chunk."""
    return tuple(length for axis, length in enumerate(stored.array.encoding.chunk) if axis != stored.axis)


@functools.lru_cache(64)
def _tiles(sample: tuple[int, ...], tile: tuple[int, ...]) -> list[tuple[_Slices, _Slices]]:
    """Return each chunk's place in a layer, and the part of the chunk that goes there. One at an edge overhangs."""
    spans = (
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(sample, tile, strict=True)
    )
    return [
        ((slice(None), *place), tuple(slice(span.stop - span.start) for span in place))
        for place in itertools.product(*spans)
    ]


class _Assembler:
    """Builds the layers of one array from their chunks."""

    def __init__(self, layout: FileLayout, *, verify: bool) -> None:
        stored: StoredArray = layout.detail
        self.tiles = _tiles(layout.shape, _tile_shape(stored))
        self._decoder = decoder_for(stored.array.encoding, verify=verify)
        self._layout = layout
        axis = stored.axis
        self._axes = None if axis is None else (axis, *(a for a in range(len(stored.array.shape)) if a != axis))

    def layer_in(self, data: Bytes) -> NDArray[Any]:
        """Return some samples' bytes as an array of them."""
        return data.view(self._layout.dtype).reshape(-1, *self._layout.shape)

    def chunk(self, data: Bytes, offset: int, piece: int) -> NDArray[Any]:
        """Decode a chunk, and put the axis of the samples first."""
        values = self._decoder.values(data, offset, piece)
        return values[None] if self._axes is None else values.transpose(self._axes)

    def place(self, layer: NDArray[Any], tile: int, chunk: NDArray[Any]) -> None:
        place, part = self.tiles[tile]
        layer[place] = chunk[(slice(len(layer)), *part)]


class _StoreIndex(Index):
    """What the indexes of Zarr share."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        arrays = [self.layout(file).detail for file in np.flatnonzero(self.counts).tolist()]
        self._chunk_bytes: int = sum(stored.stored_bytes for stored in arrays)
        self.samples_per_chunk = max((stored.depth for stored in arrays), default=1)
        self.read_share = self._chunk_bytes / int(file_bytes.sum())

    def own_bytes(self) -> float:
        return self._chunk_bytes / self.samples

    def series(self) -> Iterator[tuple[str, list[SeriesMember]]]:
        files = np.flatnonzero(self.counts).tolist()
        if len(files) > 1:
            yield "the Zarr data", [SeriesMember(dirname(self.paths[file]), int(self.counts[file])) for file in files]

    def decode_generated(self, job: DecodeTask, recipe: Recipe) -> None:
        self.decode(job)
        if found := recipe.content.compare(job.out, job.samples):
            row, within, *values = found
            store = self.paths[job.samples[row, FILE]].rpartition("/")[0]
            raise DlioError(
                f"{store} is corrupt: byte {within} of its sample {job.samples[row, ROW]} {differs(*values)}. "
                "Restore the store or make it again."
            )


class _ChunkIndex(_StoreIndex):
    """The index of arrays whose chunks are all there, and each part of one sample. A piece is a chunk."""

    copies = True
    one_range = False
    has_gaps = True

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._sample_bytes = self.column("decoded_bytes")
        self._tile_counts = self.column(lambda layout: layout.detail.chunks.shape[1] if layout.count else 0)
        self._first_chunks = self.column("detail.chunks")
        self._chunks = sliding_window_view(layouts.words, 3)  # A chunk's place in `words` gives its row.

    def stored_bytes(self) -> float:
        return self.own_bytes()

    def locate(self, samples: Ints) -> Ints:
        files = samples[:, FILE]
        samples[:, LENGTH] = self._sample_bytes[files]
        tiles = self._tile_counts[files]
        firsts = self._first_chunks[files] + 3 * tiles * samples[:, ROW]
        owners = np.repeat(np.arange(len(samples)), tiles)
        places = (firsts + 3 * (tiles - np.cumsum(tiles)))[owners] + 3 * np.arange(len(owners))
        pieces = table(len(owners))
        pieces[:, [FILE, OFFSET, LENGTH]] = self._chunks[places]
        pieces[:, SAMPLE] = owners
        return pieces

    def _refuse_lost_chunks(self, job: DecodeTask) -> None:
        for piece in np.flatnonzero(job.pieces[:, LENGTH] == 0)[:1].tolist():
            sample = job.samples[job.pieces[piece, SAMPLE] - job.pieces[0, SAMPLE]]
            stored: StoredArray = self.layout(int(sample[FILE])).detail
            raise CorruptDataError(*stored.loss_in(int(job.pieces[piece, FILE])), piece)

    def decode(self, job: DecodeTask) -> None:
        self._refuse_lost_chunks(job)
        files = np.unique(job.samples[:, FILE]).tolist()
        assemblers = {file: _Assembler(self.layout(file), verify=self.verify) for file in files}
        pieces = enumerate(job.pieces[:, [AT, LENGTH, OFFSET]].tolist())
        for file, start, size in job.samples[:, [FILE, AT, LENGTH]].tolist():
            assembler = assemblers[file]
            layer = assembler.layer_in(job.out[start : start + size])
            for tile in range(len(assembler.tiles)):
                piece, (at, length, offset) = next(pieces)
                assembler.place(layer, tile, assembler.chunk(job.raw[at : at + length], offset, piece))


class _PlainChunkIndex(_ChunkIndex):
    """The index of arrays whose chunks are each one sample just as it is delivered."""

    copies = False

    def decode(self, job: DecodeTask) -> None:
        self._refuse_lost_chunks(job)
        sizes = self._sample_bytes[job.samples[:, FILE]]
        for piece in np.flatnonzero(job.pieces[:, LENGTH] != sizes)[:1].tolist():
            reason = wrong_size(int(job.pieces[piece, LENGTH]), int(sizes[piece]))
            raise CorruptDataError(int(job.pieces[piece, OFFSET]), reason, piece)
        Index.decode(self, job)


class _Layers(GroupedFile):
    """The layers of one array."""

    def __init__(self, index: Index, file: int) -> None:
        self._paths = index.paths
        self._verify = index.verify
        self._layout = index.layout(file)
        self._stored: StoredArray = self._layout.detail
        self.first_rows = np.append(np.arange(0, self._layout.count, self._stored.depth), self._layout.count)
        self.bounds = self.first_rows * self._layout.stride
        self.known_damage = {}

    def requests(self, groups: range) -> Ints:
        chunks = self._stored.chunks[groups.start : groups.stop]
        chunks = chunks[chunks[..., 0] != ABSENT]
        requests = table(len(chunks))
        requests[:, [FILE, OFFSET, LENGTH]] = chunks
        requests[:, AT] = np.cumsum(chunks[:, 2]) - chunks[:, 2]
        requests[:, FLAGS] = 0 if self._stored.array.sharding else ONCE
        return requests

    def decode(self, task: GroupTask) -> list[Rows]:
        assembler = _Assembler(self._layout, verify=self._verify)
        requests = iter(task.requests.tolist())
        return [self._layer(group, assembler, requests, task) for group in task.groups]

    def _layer(self, group: int, assembler: _Assembler, requests: Iterator[list[int]], task: GroupTask) -> Rows:
        layout = self._layout
        stored = self._stored
        count = int(self.first_rows[group + 1] - self.first_rows[group])
        data = task.take(count * layout.stride)
        layer = assembler.layer_in(data)
        tiles = np.flatnonzero(stored.chunks[group, :, 0] != ABSENT).tolist()
        if len(tiles) < len(assembler.tiles):
            layer[...] = np.frombuffer(stored.array.fill, layout.dtype)[0]
        for tile in tiles:
            chunk_file, at, length, offset, *_ = next(requests)
            if not length:
                raise damaged(self._paths[chunk_file], *stored.loss_in(chunk_file))
            try:
                chunk = assembler.chunk(task.raw[at : at + length], offset, 0)
            except CorruptDataError as error:
                raise damaged(self._paths[chunk_file], error.offset, error.reason) from None
            is_layer = (chunk.shape, chunk.dtype) == (layer.shape, layer.dtype) and len(assembler.tiles) == 1
            if is_layer and chunk.flags.c_contiguous:
                data = chunk.reshape(-1).view(np.uint8)
            else:
                assembler.place(layer, tile, chunk)
        rows = interleaved(count, [(data, layout.stride)], len(data), layout.dtype.alignment, task.take)
        assert rows
        return rows


class _LayerIndex(_StoreIndex, GroupedIndex):
    """The index of arrays whose samples share chunks. A layer is a group, so it is kept until its last sample."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._layers: dict[int, _Layers] = {}

    def groups_of(self, file: int) -> GroupedFile:
        if file not in self._layers:
            self._layers[file] = _Layers(self, file)
        return self._layers[file]


def _is_plain(layout: FileLayout) -> bool:
    encoding = layout.detail.array.encoding
    as_delivered = encoding.dtype == layout.dtype and list(encoding.order) == sorted(encoding.order)
    return as_delivered and not encoding.codecs and _tile_shape(layout.detail) == layout.shape


def make_index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    arrays = [layout for layout in layouts if layout.count]
    if not arrays or any(layout.detail.depth > 1 or layout.detail.absent for layout in arrays):
        return _LayerIndex(paths, file_bytes, layouts, settings)
    return (_PlainChunkIndex if all(map(_is_plain, arrays)) else _ChunkIndex)(paths, file_bytes, layouts, settings)


def describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    stored: StoredArray = layout.detail
    array = stored.array
    codecs = [json.loads(codec)["id"] for codec in array.encoding.codecs]
    words = [f"an array of {list(array.shape)}", f"in chunks of {list(array.encoding.chunk)}"]
    if array.sharding:
        words.append(f"in shards of {list(array.sharding.shape)}")
    if stored.absent:
        words.append(f"{stored.absent:,} of {math.prod(stored.chunks.shape[:2]):,} chunks absent")
    compression = next((codec for codec in codecs if codec in COMPRESSORS), "none")
    chunk = (stored.depth, *_tile_shape(stored))
    # An imitation has a store for each array, and no subfolders for those of their chunks.
    generating = {"num_subfolders_train": 0, "record_dims": list(layout.shape or (1,))}
    generating["chunk_dims"] = list(chunk if layout.shape else (*chunk, 1))
    if array.sharding:  # A generated shard has whole samples, and about as many chunks.
        layers = math.prod(array.sharding.shape) / math.prod(array.encoding.chunk) / stored.chunks.shape[1]
        generating["shard_samples"] = max(1, round(layers)) * stored.depth
    if layout.dtype.kind not in "iufc":
        generating["record_dims"] = [*layout.shape, layout.dtype.itemsize]
        generating["chunk_dims"] = [*chunk, layout.dtype.itemsize]
    return Description(", ".join(words + codecs), compression, layout.key, stored.names, chunk, generating)
