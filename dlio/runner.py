"""The loop."""

from contextlib import closing
from functools import partial
from time import perf_counter

from dlio.checkpoint import Checkpointer, due_steps
from dlio.cluster import Cluster
from dlio.compute import make_step
from dlio.dataset.discovery import Dataset
from dlio.errors import KnockOnError
from dlio.frameworks.epoch import FrameworkEpoch
from dlio.frameworks.feed import FrameworkFeed
from dlio.metrics.progress import Progress, log
from dlio.metrics.tally import EpochTally, RankTally, cpu_seconds, device_bytes_read
from dlio.metrics.trace import Trace
from dlio.pipeline.epoch import Epoch
from dlio.pipeline.feed import Feed
from dlio.units import format_seconds

_STRETCH_SECONDS = 0.1


class Runner:
    """Trains on one rank, and counts into `tally`, which a failure leaves as it stood."""

    def __init__(
        self,
        dataset: Dataset,
        cluster: Cluster,
        tally: RankTally,
        progress: Progress,
        trace: Trace | None,
        checkpointer: Checkpointer | None,
    ) -> None:
        self._workload, self._index = dataset.workload, dataset.index
        self._cluster, self._tally, self._progress, self._trace = cluster, tally, progress, trace
        self._step = make_step(self._workload, cluster.rank, cluster.check)
        self._checkpointer = checkpointer

    def _steps(self, number: int, epoch: Epoch | FrameworkEpoch, tally: EpochTally) -> None:
        """Take the steps in stretches, which end at each checkpoint and often enough to show progress."""
        cluster, train, trace = self._cluster, self._workload.train, self._trace
        stretch = partial(
            tally.run,
            epoch,
            train.accelerators_per_rank,
            self._step,
            cluster,
            perf_counter,
            trace.step if trace else None,
        )
        checkpoints, count = iter(due_steps(self._workload, number, epoch.steps)), 0
        due = next(checkpoints, None)
        with self._progress.task(f"Epoch {number + 1}/{train.epochs}", epoch.steps, "steps") as show:
            cluster.sync()
            tally.began = perf_counter()
            epoch.start()
            while count < epoch.steps:
                cluster.check()
                count += stretch((due or epoch.steps) - count, _STRETCH_SECONDS)
                if count == due and self._checkpointer:
                    self._checkpointer.write(number, count)
                    cluster.sync()
                    ended, tally.began, due = tally.began, perf_counter(), next(checkpoints, None)
                    if trace:
                        trace.span("checkpoint", ended, tally.began)
                show(count)
        epoch.take(cluster.check)  # there is no batch left, but there may be an error

    def _epoch(self, number: int, epoch: Epoch | FrameworkEpoch) -> EpochTally:
        tally = EpochTally(epoch.reading, epoch.samples_dropped)
        self._tally.epochs.append(tally)
        cpu, device = cpu_seconds(), device_bytes_read()
        try:
            with self._cluster.watchdog.watching(epoch.probe):
                self._steps(number, epoch, tally)
        except BaseException as error:
            own = epoch.failure  # other ranks may have failed because of it, and told this one first
            self._cluster.fail(error)  # before closing, which may wait for ranks that do not know yet
            epoch.close(abort=True)
            if own and own is not error and not isinstance(own, KnockOnError):
                raise own from None
            raise
        finally:
            tally.cpu_seconds, after = cpu_seconds() - cpu, device_bytes_read()
            tally.device_bytes_read = None if device is None or after is None else after - device
        return tally

    def train(self, feed: Feed | FrameworkFeed) -> None:
        epochs = self._workload.train.epochs
        for number in range(epochs):
            with closing(feed.epoch(number)) as epoch:
                tally = self._epoch(number, epoch)
            self._index.end_epoch(self._cluster)
            if self._cluster.rank == 0:
                log.info("Epoch %d/%d took %s.", number + 1, epochs, format_seconds(tally.seconds))
            log.debug("Epoch %d: %d samples, %d reads.", number + 1, tally.samples, tally.reading.reads.count)
