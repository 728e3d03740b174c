"""One epoch of batches, for a loop of your own."""

import operator
import weakref
from typing import Self

from dlio.cluster import connect
from dlio.dataset.discovery import discover
from dlio.errors import DlioError, UsageError
from dlio.library.api import checked
from dlio.metrics.progress import log
from dlio.pipeline.batch import Batch
from dlio.pipeline.epoch import Epoch
from dlio.pipeline.feed import Feed
from dlio.workload import Workload


def _close(epoch: Epoch, feed: Feed) -> None:
    epoch.close()
    feed.close()


class Loader:
    """The batches of one epoch of an existing dataset, for `for` or `async for`, once.

    Under mpiexec every rank makes one, and gets its own share. Reading begins at `with` or at the first batch.
    Warnings go to the logger `dlio`.
    """

    def __init__(self, workload: Workload, epoch: int = 0) -> None:
        if not 0 <= operator.index(epoch) < 2**63:
            raise UsageError(f"an epoch is counted from 0, and cannot be {epoch}.")
        cluster = connect()
        with cluster.together():
            dataset = discover(checked(workload), cluster)
            feed = Feed(dataset, cluster, remember=False)
            self._epoch = feed.epoch(int(epoch))
            self._close = weakref.finalize(self, _close, self._epoch, feed)
        self._taken = 0
        for warning in dataset.warnings:
            log.warning("%s", warning)

    def __len__(self) -> int:
        """Return the number of batches."""
        return self._epoch.steps

    def close(self) -> None:
        """Stop reading, end the threads and close the files. Batches that were taken stay valid."""
        self._close()

    def _take(self) -> Batch | None:
        self._epoch.start()
        batch = self._epoch.take()
        if batch is not None:
            self._taken += 1
            return batch
        self.close()
        if self._taken < len(self):
            raise DlioError("this Loader was closed before its last batch. Make another.")
        return None

    def __iter__(self) -> Self:
        if self._taken == len(self) > 0:
            raise DlioError("this Loader has given its one epoch. Make another: dlio.Loader(workload, epoch=N).")
        return self

    def __next__(self) -> Batch:
        batch = self._take()
        if batch is None:
            raise StopIteration
        return batch

    def __aiter__(self) -> Self:
        return self.__iter__()

    async def __anext__(self) -> Batch:
        self._epoch.start()
        await self._epoch.ready()
        batch = self._take()
        if batch is None:
            raise StopAsyncIteration
        return batch

    def __enter__(self) -> Self:
        self._epoch.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.close()
