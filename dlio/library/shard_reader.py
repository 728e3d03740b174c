"""A rank's share of a dataset, for the adapters: found once, then read in any process and thread without MPI."""

import weakref
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any

from numpy.typing import NDArray

from dlio.cluster import Cluster, connect
from dlio.cluster.watchdog import Watchdog
from dlio.errors import UsageError
from dlio.library.loader import for_loading, log_skipped
from dlio.library.running import checked
from dlio.meters.progress import log
from dlio.phases.dataset_lease import discover_and_hold
from dlio.phases.discovery import IndexedDataset, discover
from dlio.phases.locations import watching_data
from dlio.pipeline.batch import Batch
from dlio.pipeline.delivery import Delivery, SampleType
from dlio.pipeline.pipeline import Pipeline, prepare_cache
from dlio.pipeline.shard_spec import ShardSpec
from dlio.workload import Workload

Item = NDArray[Any] | dict[str, NDArray[Any]]


class ShardReader:
    """Every rank makes one. It gives samples, or stacked batches if it is `batched`."""

    def __init__(self, workload: Workload, *, batched: bool) -> None:
        if checked(workload).reader.file_access == "collective" or workload.storage.engine == "mpiio":
            raise UsageError(
                "a framework's workers may not call MPI, which reader.file_access=collective and "
                "storage.engine=mpiio do. Leave those keys unset, or use dlio.Loader."
            )
        self.batched = batched
        self.batch_size = workload.reader.batch_size if batched else None
        self._cluster = connect()
        with self._cluster.together(), watching_data(workload, self._cluster), ExitStack() as stack:
            self._workload = for_loading(workload, self._cluster)
            self._found: IndexedDataset | None = discover_and_hold(
                self._workload, self._cluster, stack, every_rank=True
            )
            self._shard_spec = ShardSpec.of(workload.loader_settings, self._cluster)
            weakref.finalize(self, stack.pop_all().close)  # a framework never says that it has made its last pass
        for warning in self.found.warnings:
            log.warning("%s", warning)
        for sample_type in self.sample_types():
            for layout in sample_type.index.layouts.kinds:
                if layout.count and (layout.dtype.kind not in "biufc" or layout.dtype.char in "gG"):
                    raise UsageError(f"a tensor cannot hold samples of the type {layout.dtype}. Use dlio.Loader.")

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned, and not forked, finds the index again by itself."""
        return vars(self) | {"_found": None, "_cluster": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cluster=Cluster())

    @property
    def found(self) -> IndexedDataset:
        self._found = self._found or discover(self._workload, Cluster(), ranks=self._shard_spec.ranks)
        return self._found

    @property
    def keys(self) -> tuple[str, ...] | None:
        """The keys of each item, if `dataset.key` is a list. An item is then a dictionary."""
        key = self._workload.dataset.key
        return key if isinstance(key, tuple) else None

    def sample_types(self) -> list[SampleType]:
        """Return the type of each key's samples."""
        delivery = Delivery.of(self.found.index, self.found.workload.loader_settings)
        labelled = len(self.keys or ()) > len(delivery.types)
        return [*delivery.types, delivery.label_type] if labelled else delivery.types

    def count(self, epoch: int) -> int:
        """Return how many items the rank gets."""
        workload = self.found.workload
        samples = self._shard_spec.sampler(self.found.index, workload.loader_settings, epoch).size
        return -(-samples // workload.reader.batch_size) if self.batched else samples

    def evict(self) -> None:
        """Do what `reader.cache` asks for before an epoch. A worker must not: it would evict what the others read."""
        if self.found.workload.reader.cache == "evict" and self._workload.reader.data_loader != "synthetic":
            with watching_data(self._workload, self._cluster):
                prepare_cache(self.found.dataset, self._cluster)

    def arrays(self, number: int, worker: int = 0, workers: int = 1) -> Generator[Item, None, None]:
        """Yield one worker's items of an epoch. Dropping the generator ends its threads."""
        shard_spec = self._shard_spec._replace(worker=worker, workers=workers)
        watchdog = Watchdog(self._shard_spec.rank)
        watchdog.timeout = self._workload.storage.stall_timeout
        with (
            closing(Pipeline(self.found.dataset, Cluster(), single=True, shard_spec=shard_spec)) as pipeline,
            closing(pipeline.epoch(number)) as epoch,
        ):
            epoch.start()
            with watchdog.watching(epoch.stalls):
                while (batch := epoch.take(watchdog.inspect)) is not None:
                    yield from self._items(batch)
            log_skipped(epoch)

    def _arrays(self, batch: Batch) -> Iterator[NDArray[Any]]:
        return map(_for_a_tensor, (batch.array(),) if self.batched else batch)

    def _items(self, batch: Batch) -> Iterator[Item]:
        keys = self.keys
        if not keys:
            return self._arrays(batch)
        by_key = [self._arrays(batch.field(key)) for key in keys]
        return (dict(zip(keys, arrays, strict=True)) for arrays in zip(*by_key, strict=True))


def _for_a_tensor(array: NDArray[Any]) -> NDArray[Any]:
    """Copy only what a framework cannot take as it lies."""
    if array.dtype.isnative and array.flags.aligned and array.flags.writeable:
        return array
    return array.astype(array.dtype.newbyteorder("="))
