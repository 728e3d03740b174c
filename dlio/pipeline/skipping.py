"""Takes damaged samples out of their windows, and keeps the batches full."""

import numpy as np

from dlio._native.columns import ID, Ints
from dlio.errors import DlioError, without_remedy
from dlio.meters.skipped import SkippedSamples
from dlio.pipeline.batch import SampleTable


class Skipper:
    """Any thread may `note` damage. The event loop's thread makes the other calls, for each window in its order."""

    def __init__(self, batch_size: int, skipped: SkippedSamples) -> None:
        self._batch_size = batch_size
        self._skipped = skipped
        self._reasons: dict[int, str] = {}  # by id, for the windows that are under way
        self._left_over: SampleTable | None = None

    def note(self, ids: Ints, error: DlioError) -> None:
        for sample_id in ids.tolist():
            self._reasons.setdefault(sample_id, without_remedy(error))

    def without_damaged(self, samples: SampleTable) -> SampleTable:
        if not self._reasons:
            return samples
        ids = samples.table[:, ID]
        damaged = np.isin(ids, list(self._reasons))
        for sample_id in ids[damaged].tolist():
            self._skipped.add(sample_id, self._reasons.pop(sample_id))
        return SampleTable(samples.table[~damaged], samples.buffers)

    def whole_batches(self, samples: SampleTable, *, last: bool) -> SampleTable:
        """Return the samples that fill batches. The rest go first in the next window, unless this is the `last`."""
        table, buffers = samples
        if self._left_over:
            table = np.concatenate((self._left_over.table, table))
            buffers = self._left_over.buffers | buffers
        end = len(table) if last else len(table) - len(table) % self._batch_size
        rest = table[end:]
        self._left_over = SampleTable.of(rest, buffers) if len(rest) else None
        return SampleTable(table[:end], buffers)
