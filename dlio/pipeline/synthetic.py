"""The samples of `reader.data_loader=synthetic`, which are never read."""

import numpy as np

from dlio._native.columns import AT, LENGTH, Bytes, Ints
from dlio._native.content import Content
from dlio.dataset.order import Sampler
from dlio.errors import UsageError
from dlio.formats.base import Index
from dlio.resources import usable_memory_bytes
from dlio.units import format_bytes
from dlio.workload.loader_settings import LoaderSettings, resized_bytes


class SyntheticBatches:
    """The source of synthetic batches. Each has its own ids, and is a read-only view of the same bytes."""

    def __init__(self, index: Index, settings: LoaderSettings) -> None:
        self._index = index
        self._batch = min(settings.reader.batch_size, index.samples)
        self._size = resized_bytes(settings) or index.layouts[0].stride
        needed = self._batch * self._size
        refusal = UsageError(
            f"a batch of {format_bytes(needed)} does not fit in memory. Lower {settings.batch_size_key}."
        )
        if needed > usable_memory_bytes():
            raise refusal
        try:
            data = np.empty(needed, np.uint8)
        except MemoryError:
            raise refusal from None
        Content(0).fill(data, 0, 0, self._size)
        data.flags.writeable = False
        self.buffers: dict[int, Bytes] = {0: data}

    def rows(self, sampler: Sampler, start: int, stop: int) -> Ints:
        samples = self._index.find(sampler.ids(start, stop))
        samples[:, AT] = np.arange(start, stop) % self._batch * self._size
        samples[:, LENGTH] = self._size
        return samples
