"""What an imitation must know of one key of a dataset, and how its requests depend on the counts of files."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlio.formats.base import FileLayout, Index, examples
from dlio.formats.format import Description
from dlio.study.dataset_imitation.chunks import ChunkMix
from dlio.study.dataset_imitation.counts import Requests
from dlio.study.dataset_imitation.epoch_cost import block_bytes, sizes_read_whole


@dataclass(frozen=True)
class Original:
    """A key that makes requests of its own, or the samples of a format that has no keys."""

    format: str
    index: Index
    description: Description
    mean_bytes: float  # of a sample
    stdev_bytes: float

    @property
    def shape(self) -> tuple[int, ...] | None:
        shapes = list(examples(self.index.layouts, lambda layout: layout.shape))
        return shapes[0] if len(shapes) == 1 and -1 not in shapes[0] else None

    @functools.cached_property
    def chunk_mix(self) -> ChunkMix | None:
        """The shapes of its chunks, if it is HDF5 that has several."""
        if self.format != "hdf5" or self.index.by_library or self.shape is None:
            return None
        if "num_dset_per_record" in self.description.generating:
            return None
        mix = ChunkMix(self.index, self.shape)
        return mix if len(mix.shapes) > 1 else None

    @property
    def has_layers(self) -> bool:
        """Whether it has chunks with an axis for the samples. Those of a series of several shapes have none."""
        return len(self.description.chunk) == len(self.shape or ()) + 1 and not self.index.by_library

    @property
    def is_filtered(self) -> bool:
        return self.description.compression != "none" or "compression" in self.description.generating

    def _chunk_counts(self, layout: FileLayout) -> tuple[int, int]:
        """Return the chunks of a file that are stored, and those that are absent."""
        if self.format not in ("hdf5", "zarr") or not layout.count or layout.detail.chunks is None:
            return 0, 0
        chunks = layout.detail.chunks
        absent = layout.detail.absent if self.format == "zarr" else int(np.count_nonzero(chunks[:, 1] == 0))
        return chunks.size // 3 - absent, absent

    @functools.cached_property
    def stored_chunks(self) -> float:
        return self.index.total(lambda layout: self._chunk_counts(layout)[0])

    @functools.cached_property
    def lacks_chunks(self) -> bool:
        return self.has_layers and any(self._chunk_counts(layout)[1] for layout in self.index.layouts)

    def grid_size(self, rows: Any) -> Any:
        """Return how many chunks cover so many rows."""
        depth, *tile = self.description.chunk
        tiles = math.prod(-(-length // step) for length, step in zip(self.shape or (), tile, strict=False))
        return tiles * -(-rows // depth)

    @functools.cached_property
    def requests(self) -> Requests | None:
        """Its requests under `indexed` access in order, if it is read in blocks or in whole chunks."""
        index = self.index
        if (sizes := sizes_read_whole(index)) is not None:
            longest = min(block_bytes(index), sizes.sum())
            sample_bytes = sizes.sum() / index.samples
            blocks = np.ceil(sizes / longest).sum()
            return Requests(blocks, lambda files, rows: files * np.ceil(rows * sample_bytes / longest - 1e-9))
        if self.chunk_mix:
            return self.chunk_mix.in_order()
        if not (self.has_layers and (self.format == "zarr" or self.is_filtered) and (chunks := self.stored_chunks)):
            return None
        if self.lacks_chunks:
            return Requests(chunks, lambda files, rows: files * np.rint(chunks / files).clip(1, self.grid_size(rows)))
        return Requests(chunks, lambda files, rows: files * self.grid_size(rows))
