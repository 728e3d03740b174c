"""Where the selected buffers of a file's record batches lie, and how a group of them becomes rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import AT, LENGTH, Bytes, Ints
from dlio._native.covering import covering, places_of
from dlio.formats.arrow.batches import StoredBatch, unpacked
from dlio.formats.arrow.decoding import GroupDecoder
from dlio.formats.arrow.schema import NodePath
from dlio.formats.limits import check_expansion
from dlio.formats.tables.groups import Groups
from dlio.formats.tables.values import Values, values_of

_PADDING_BYTES = 63  # Writers align buffers to 8 or to 64 bytes.


def ranges_of(batches: list[StoredBatch]) -> Ints:
    """Return the offset and the length of each buffer. Columns of nulls have none, and then get a byte of metadata."""
    ranges = [one for batch in batches for one in batch.ranges()]
    return np.array(ranges or [(batches[0].offset, 1)], np.int64)


def requests_for(ranges: Ints, file: int = 0, group: int = 0) -> Ints:
    """Return the requests that cover the buffers of a group."""
    return covering(file, group, ranges[None, :, 0], ranges[None, :, 1], _PADDING_BYTES)


@dataclass(frozen=True)
class RowRanges:
    """Where each row lies, in a file whose selected leaves are stored just as they are delivered."""

    first_rows: Ints  # of each record batch
    # By batch and leaf: what to add to an offset in the leaf's rows, laid end to end, to get the offset in the file.
    shifts: Ints
    bounds: Ints | None  # where there are several leaves: those of the rows of each leaf of varying length


@dataclass(frozen=True)
class BatchGroups(Groups):
    """The record batches of one file, in groups."""

    file_bytes: int
    batch_count: int
    paths: tuple[NodePath, ...]  # to each leaf
    words: NDArray[Any]  # the batches of all groups, packed
    first_words: NDArray[Any]  # of each group, followed by the count of all words
    ranges: RowRanges | None = None

    @property
    def stored_groups(self) -> int:
        return self.batch_count

    def batches(self, group: int) -> list[StoredBatch]:
        return list(unpacked(self.words[self.first_words[group] : self.first_words[group + 1]]))

    def requests(self, file: int, groups: range) -> Ints:
        requests = np.concatenate([requests_for(ranges_of(self.batches(group)), file, group) for group in groups])
        requests[:, AT] = requests[:, LENGTH].cumsum() - requests[:, LENGTH]
        return requests

    def values(self, path: str, group: int, requests: Ints, raw: Bytes, *, verify: bool) -> list[Values]:
        batches = self.batches(group)
        ranges = ranges_of(batches)
        (starts,) = places_of(requests, ranges[None, :, 0], ranges[None, :, 1])
        places = dict(zip(map(tuple, ranges.tolist()), starts.tolist(), strict=True))

        def bytes_at(offset: int, length: int) -> Bytes:
            data = raw[places[offset, length] :][:length]
            # pyarrow needs aligned values, and the request before may have had any length.
            return data.copy() if data.ctypes.data % 8 else data

        decoder = GroupDecoder(bytes_at, partial(check_expansion, path, file_bytes=self.file_bytes))
        return values_of(decoder.arrays(batches, self.paths), self.leaves)
