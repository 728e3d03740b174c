"""One epoch of batches, for a loop of your own."""

import os
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from numbers import Integral
from typing import Self

from dlio.cluster import Cluster, connect
from dlio.cluster.watchdog import Watchdog
from dlio.errors import DlioError, UsageError
from dlio.library.running import checked
from dlio.meters.progress import log
from dlio.phases.dataset_lease import discover_and_hold
from dlio.phases.locations import data_backend, watching_data
from dlio.pipeline.batch import Batch
from dlio.pipeline.epoch import Epoch
from dlio.pipeline.pipeline import Pipeline
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.keys import completed


def checked_epoch(epoch: int) -> int:
    if not isinstance(epoch, Integral) or not 0 <= epoch < 2**63:
        raise UsageError(f"an epoch is counted from 0, and cannot be {epoch!r}.")
    return int(epoch)


def for_loading(workload: Workload, cluster: Cluster) -> Workload:
    """Return the workload as the library's loaders read it. Every rank calls this."""
    if checked(workload).reader.use_framework_loader:
        log.warning("reader.use_framework_loader has no effect: only a run reads with a framework's loader.")
    # The caller may change its working directory later.
    folder = cluster.first(lambda: data_backend(workload).absolute(workload.dataset.data_folder))
    return completed(workload, {"dataset.data_folder": folder, "reader.use_framework_loader": False})


def log_skipped(epoch: Epoch) -> None:
    skipped = epoch.reading.skipped
    if skipped.count:
        log.warning("Skipped %s. %s", plural(skipped.count, "damaged sample"), " ".join(skipped.first.values()))


def _close(epoch: Epoch, pipeline: Pipeline, held: ExitStack, process: int, *, abort: bool) -> None:
    if os.getpid() == process:
        with held:
            epoch.close(abort=abort)
            log_skipped(epoch)
            pipeline.close()


class Loader:
    """The batches of one epoch of an existing dataset, for `for` or `async for`, once.

    Under mpiexec every rank makes one, and gets its own share. Reading begins at `with` or at the first batch.
    Outside `with`, leaving a loop early closes it. Warnings go to the logger `dlio`.
    """

    def __init__(self, workload: Workload, epoch: int = 0) -> None:
        epoch = checked_epoch(epoch)
        cluster = connect()
        self._process = os.getpid()
        self._taken = 0
        self._entered = False
        with cluster.together(), watching_data(checked(workload), cluster), ExitStack() as stack:
            dataset = discover_and_hold(for_loading(workload, cluster), cluster, stack, every_rank=True)
            self._pipeline = Pipeline(dataset.dataset, cluster, single=True)
            self._epoch = self._pipeline.epoch(epoch)
            self._held = stack.pop_all()
            self._abort = weakref.finalize(
                self, _close, self._epoch, self._pipeline, self._held, self._process, abort=True
            )
        self._cluster = cluster
        self._skipped_files = 0 if cluster.rank else len(dataset.index.skipped_files())
        self._watchdog = Watchdog(cluster.rank)
        self._watchdog.timeout = workload.storage.stall_timeout
        for warning in dataset.warnings:
            log.warning("%s", warning)

    def __len__(self) -> int:
        """Return the number of batches. There are fewer if damaged samples are skipped."""
        return self._epoch.batches

    @property
    def samples_skipped(self) -> int:
        """The damaged samples that `reader.on_error=skip` has passed over so far."""
        return self._epoch.reading.skipped.count + self._skipped_files

    @property
    def classes(self) -> list[str]:
        """In a folder of classes, their names in the order of their labels."""
        return self._epoch.delivery.classes.names

    def close(self) -> None:
        """Stop reading, end the threads and close the files. Batches that were taken stay valid."""
        if self._abort.detach():
            _close(self._epoch, self._pipeline, self._held, self._process, abort=False)

    def _start(self) -> None:
        if os.getpid() != self._process:
            raise DlioError("a Loader's threads do not survive a fork. Make it in the process that uses it.")
        self._epoch.start()

    def _check(self) -> None:
        with self._watchdog.watching(self._epoch.stalls):
            self._watchdog.inspect()

    def _fail(self, error: DlioError) -> None:
        self._cluster.note_lone_failure(error)
        self._abort()

    def _take(self) -> Batch | None:
        try:
            batch = self._epoch.take(self._check)
        except DlioError as error:
            self._fail(error)
            raise
        except BaseException:  # A notebook keeps an interrupt's traceback, and with it the iterator.
            self._iteration_ended()
            raise
        if batch is not None:
            self._taken += 1
            return batch
        if not self._epoch.serves_others:  # Closing would wait for those ranks, which may be waiting for the caller.
            self.close()
        if self._taken < self._epoch.batches_kept:
            raise DlioError(
                "this Loader was closed before its last batch, as dropping an iterator over it does outside `with`. "
                "Make another."
            )
        return None

    def _iteration_ended(self) -> None:
        """The caller has stopped taking batches. A rank that reads for others stays open, or it might block."""
        if not self._entered and not self._epoch.serves_others:
            self.close()

    def _iterator(self) -> "_Iterator":
        if self._taken >= self._epoch.batches_kept and self._taken:
            raise DlioError("this Loader has given its one epoch. Make another: dlio.Loader(workload, epoch=N).")
        return _Iterator(self)

    def __iter__(self) -> Iterator[Batch]:
        return self._iterator()

    def __next__(self) -> Batch:
        self._start()
        batch = self._take()
        if batch is None:
            raise StopIteration
        return batch

    def __aiter__(self) -> AsyncIterator[Batch]:
        return self._iterator()

    async def __anext__(self) -> Batch:
        self._start()
        try:
            await self._epoch.ready(self._check)
        except DlioError as error:
            self._fail(error)
            raise
        except BaseException:  # A cancelled task's traceback keeps the iterator alive.
            self._iteration_ended()
            raise
        batch = self._take()
        if batch is None:
            raise StopAsyncIteration
        return batch

    def __enter__(self) -> Self:
        self._start()
        self._entered = True
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self._abort()
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.__exit__(failure)


class _Iterator:
    """What a `for` or an `async for` holds, and drops as it is left, however that happens.

    An async generator would not do: it is closed only on a later turn of the event loop, if there is one.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return next(self._loader)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        return await anext(self._loader)

    def __del__(self) -> None:
        self._loader._iteration_ended()
