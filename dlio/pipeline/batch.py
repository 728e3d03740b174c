"""Samples in buffers, as the pipeline passes them on and as users see them."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.batches import BatchRows
from dlio._native.columns import AT, BUFFER, FILE, ID, LENGTH, ROW, WIDTH, Bytes, Ints
from dlio._native.copying import gather, resize
from dlio.dataset.fields import LABEL
from dlio.errors import REMAKE_IT, DamagedError, DlioError
from dlio.pipeline.delivery import Delivery


class SampleTable(NamedTuple):
    """A table of samples, and the buffers that it points into, by serial number.

    Where a sample has several keys, their tables lie side by side in this one.
    """

    table: Ints
    buffers: dict[int, Bytes]

    @classmethod
    def of(cls, rows: Ints, buffers: dict[int, Bytes]) -> "SampleTable":
        """Return the rows with only those of the buffers that they point into."""
        return cls(rows, {serial: buffers[serial] for serial in np.unique(rows[:, BUFFER::WIDTH]).tolist()})


class Batch(BatchRows):
    """One step's samples. They never change, however long the batch or an array from it is kept."""

    __slots__ = ()
    _delivery: Delivery

    def __repr__(self) -> str:
        return f"<dlio.Batch of {len(self)} samples>"

    @property
    def ids(self) -> NDArray[np.int64]:
        """Each sample's number, counting through the files in the natural order of their names."""
        return self._table[:, ID].copy()

    def __getitem__(self, position: int) -> NDArray[Any]:
        """Return one sample as a view, in its own dtype and shape."""
        sample = self._table[operator.index(position)].tolist()
        dtype, shape = self._delivery.types[0].of(sample)
        data = self._buffers[sample[BUFFER]][sample[AT] : sample[AT] + sample[LENGTH]]
        try:
            return data.view(dtype).reshape(shape)
        except ValueError:  # Pages without a checksum may decode to other rows than they did for the index.
            path = self._delivery.index.paths[sample[FILE]]
            raise DamagedError(
                f"{path} is corrupt: its row {sample[ROW]} has not the shape {shape}. {REMAKE_IT}"
            ) from None

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self.__getitem__, range(len(self)))

    def field(self, name: str) -> "Batch":
        """Return another key of the same samples: one of `dataset.key`, or `label` in a folder of classes."""
        delivery = self._delivery
        if name in delivery.names:
            number = delivery.names.index(name)
            table = self._table[:, number * WIDTH : (number + 1) * WIDTH].copy()
            return Batch(table, self._buffers, delivery.of_one(name, delivery.types[number]))
        if name != LABEL:
            raise delivery.no_such_key(name)
        table = self._table[:, :WIDTH].copy()
        labels = delivery.classes.of_files[table[:, FILE]]
        table[:, AT] = np.arange(len(table)) * labels.itemsize
        table[:, LENGTH] = labels.itemsize
        table[:, BUFFER] = 0
        return Batch(table, {0: labels.view(np.uint8)}, delivery.of_one(name, delivery.label_type))

    def _kinds(self) -> set[tuple[np.dtype[Any], tuple[int, ...]]]:
        """Return the samples' types and shapes."""
        sample_type = self._delivery.types[0]
        if sample_type.shapes_vary:
            return set(map(sample_type.of, self._table.tolist()))
        index = sample_type.index
        files = np.unique(self._table[:, FILE]).tolist() if len(index.layouts) > 1 else [0]
        return {(layout.dtype, layout.shape) for layout in map(index.layout, files)}

    def _resize_into(self, rows: Bytes) -> None:
        for serial in np.unique(self._table[:, BUFFER]).tolist():
            (places,) = np.nonzero(self._table[:, BUFFER] == serial)
            resize(self._buffers[serial], self._table[places], places, rows.reshape(-1), rows.shape[1])

    def array(self) -> NDArray[Any]:
        """Return the samples stacked: a view where they lie end to end in memory, and else a copy."""
        table = self._table
        first = self[0]
        if len(self._kinds()) > 1 or (table[:, LENGTH] != first.nbytes).any():
            for other in self:
                if (other.shape, other.dtype) != (first.shape, first.dtype):
                    raise DlioError(
                        f"this batch cannot be stacked: it has samples of {first.dtype}{list(first.shape)} and "
                        f"{other.dtype}{list(other.shape)}. Take them one at a time, with batch[i]."
                    )
        at = int(table[0, AT])
        serial = int(table[0, BUFFER])
        size = len(table) * first.nbytes
        if (table[:, BUFFER] == serial).all() and (np.diff(table[:, AT]) == first.nbytes).all():
            data = self._buffers[serial][at : at + size]
        else:
            data = np.empty(size, np.uint8)
            gather(self._buffers, table.copy(), data, 1)
        return data.view(first.dtype).reshape(len(table), *first.shape)
