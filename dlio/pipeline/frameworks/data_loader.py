"""`indexed` access through a real `torch.utils.data.DataLoader`, in the order that the pool would read."""

import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from dlio._native.columns import FILE, ROW
from dlio.dataset.order import Sampler
from dlio.errors import DlioError
from dlio.formats.base import Index
from dlio.pipeline.frameworks.epoch import Batches, FrameworkBatch
from dlio.pipeline.frameworks.library_readers import LibraryReader
from dlio.workload.loader_settings import LoaderSettings, resized_bytes

_FILES_KEPT_OPEN = 64  # by each worker
_IDS_AT_ONCE = 8192


def _ids(sampler: Sampler) -> Iterator[int]:
    for start in range(0, sampler.size, _IDS_AT_ONCE):
        yield from sampler.ids(start, min(start + _IDS_AT_ONCE, sampler.size)).tolist()


class MapStyleDataset:
    """A map-style dataset. Only the workers, each with its own copy, ever open a file."""

    def __init__(self, index: Index, settings: LoaderSettings, library: LibraryReader) -> None:
        self._index = index
        self._settings = settings
        self._library = library
        self._resized = resized_bytes(settings)
        self._open: dict[int, tuple[Any, ExitStack]] = {}

    def __len__(self) -> int:
        return self._index.samples

    def _array(self, file: int) -> Any:
        if file not in self._open:
            if len(self._open) >= (1 if self._library.loads_whole else _FILES_KEPT_OPEN):
                self._open.pop(next(iter(self._open)))[1].close()
            stack = ExitStack()
            self._open[file] = self._library.open(file, stack), stack
        return self._open[file][0]

    def __getitem__(self, number: int) -> Any:
        """Return a sample, or the error that reading it gave.

        If the error were raised, the DataLoader would put the worker's traceback in its message.
        """
        file, row = self._index.find(np.array([number]))[0, [FILE, ROW]].tolist()
        try:
            sample = self._library.rows(file, self._array(file), row, row + 1)[0]
        except DlioError as error:
            return error
        if self._index.layout(file).count == 1:
            self._open.pop(file)[1].close()
        if seconds := self._settings.reader.preprocess_time:
            time.sleep(seconds)
        return torch.from_numpy(np.resize(sample, self._resized) if self._resized else sample)

    def _collate(self, samples: list[Any]) -> Any:
        if error := next((sample for sample in samples if isinstance(sample, DlioError)), None):
            return error
        return default_collate(samples) if self._library.uniform or self._resized else torch.cat(samples), len(samples)

    def load(self, sampler: Sampler) -> Batches:
        reader = self._settings.reader
        with warnings.catch_warnings():
            # It is deliberate to have more workers than cores: they hide the storage's latency.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            batches = iter(
                DataLoader(
                    self,
                    reader.batch_size,
                    sampler=_ids(sampler),
                    num_workers=reader.read_threads,
                    collate_fn=self._collate,
                    timeout=self._settings.storage.stall_timeout,
                    multiprocessing_context="fork",  # the workers inherit the index
                    prefetch_factor=max(2, -(-reader.prefetch_size // reader.read_threads)),
                    generator=torch.Generator(),  # without its own, the loader would advance the global generator
                )
            )
        try:
            for batch in batches:
                if isinstance(batch, DlioError):
                    raise batch
                yield FrameworkBatch(batch[0], batch[1], batch[0].nbytes)
        except RuntimeError as error:  # a worker was killed, ran out of shared memory or did not answer
            reason = str(error).strip().rpartition("\n")[2].rstrip(".")
            raise DlioError(
                f"the DataLoader failed: {reason}. Check the storage, storage.stall_timeout, and the room in /dev/shm."
            ) from None
        finally:
            batches._shutdown_workers()  # the public way is to drop the iterator, but a traceback may hold it
