"""Feeds Arrow's scan and decoding what a coverage-guided fuzzer makes up. It is run as fuzz/parsers.py is.

Give it a folder of small Arrow files to start from: random bytes seldom pass for a schema.
"""

import sys
from contextlib import suppress

import atheris
import numpy as np

from dlio._native.columns import LENGTH, OFFSET, Bytes
from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths
from dlio._native.reads import Reader
from dlio._native.throttle import Throttle
from dlio.errors import CorruptDataError, DlioError
from dlio.storage.metered_file import MeteredFile

with atheris.instrument_imports(include=["dlio.formats.arrow", "dlio.formats.tables"]):
    from dlio.formats.arrow.scanning import scan
    from dlio.formats.base import GroupTask
    from dlio.formats.tables.groups import TableFile
    from dlio.workload.keys.dataset import DatasetKeys

KEYS = DatasetKeys()


class MemoryFile(MeteredFile):
    """Its reads reach no storage, and are not counted."""

    def __init__(self, data: bytes) -> None:
        super().__init__(Reader(ListedPaths(["a.arrow"]), 0, Throttle(0, 0), 0), Meter(), 0, "a.arrow", len(data))
        self._data = np.frombuffer(data, np.uint8)

    def _read(self, offset: int, out: Bytes) -> None:
        out[:] = self._data[offset : offset + len(out)]


def one_input(data: bytes) -> None:
    source = MemoryFile(data)
    with suppress(DlioError, CorruptDataError):
        layout = scan(source, KEYS, None)
        if not layout.count:
            return
        first_rows = layout.detail.first_rows
        bounds = first_rows * layout.stride if layout.bounds is None else layout.bounds[first_rows]
        file = TableFile(source.path, source.size, bounds, verify=True)
        for group in range(len(first_rows) - 1):
            groups = range(group, group + 1)
            requests = layout.detail.requests(0, groups)
            raw = np.concatenate([source.read_at(*request) for request in requests[:, [OFFSET, LENGTH]].tolist()])
            assert len(raw) == requests[:, LENGTH].sum()
            task = GroupTask(groups, requests, raw, lambda size: np.empty(size, np.uint8), None)
            (rows,) = layout.detail.rows(task, file)
            assert rows.count == layout.detail.rows_in(group)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
