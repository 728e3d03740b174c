"""The part of a workload that says how one split of a dataset is read."""

import math
from typing import Any, NamedTuple

import numpy as np

from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.keys.reader import ReaderKeys
from dlio.workload.keys.storage import StorageKeys
from dlio.workload.keys.train import TrainKeys
from dlio.workload.section import Section


class LoaderSettings(Section):
    """The files, the readers, the storage and the steps that take the batches. Evaluation has settings of its own."""

    dataset: DatasetKeys = DatasetKeys()
    reader: ReaderKeys = ReaderKeys()
    storage: StorageKeys = StorageKeys()
    train: TrainKeys = TrainKeys()

    @property
    def batch_size_key(self) -> str:
        """The key that set `reader.batch_size` here, for a message to name."""
        return "reader.batch_size_eval" if self.dataset.role == "valid" else "reader.batch_size"


class Resized(NamedTuple):
    """What every sample becomes before a step takes it."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, settings: LoaderSettings) -> "Resized | None":
        reader = settings.reader
        size = settings.dataset.record_length_bytes_resize
        if reader.transformed_record_dims:
            return cls(np.dtype(reader.transformed_record_element_type), reader.transformed_record_dims)
        return cls(np.dtype(np.uint8), (size,)) if size else None

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def resized_bytes(settings: LoaderSettings) -> int:
    """Return the bytes of a resized sample, or 0 where samples stay as they are."""
    resized = Resized.of(settings)
    return resized.bytes if resized else 0
