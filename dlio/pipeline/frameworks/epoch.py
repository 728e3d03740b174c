"""One epoch of a framework's loader, as the loop takes it."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from dlio.dataset.order import Sampler, steps_for
from dlio.errors import DlioError
from dlio.formats.base import Index
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.stats import PipelineStats
from dlio.pipeline.source import ForeignSource
from dlio.workload.loader_settings import LoaderSettings


class FrameworkBatch(NamedTuple):
    """A framework's batch."""

    data: Any
    samples: int
    sample_bytes: int

    @property
    def _count(self) -> int:
        """The samples, as the native loop calls them."""
        return self.samples


Batches = Generator[FrameworkBatch, None, None]


class FrameworkEpoch(ForeignSource):
    """`batches` reads nothing before its first item is asked for, and stops its workers when it is closed."""

    def __init__(
        self, batches: Batches, index: Index, settings: LoaderSettings, sampler: Sampler, residency: CacheResidency
    ) -> None:
        self._source = batches
        self._owed = sampler.size
        self.samples = sampler.size
        self.batches = -(-sampler.size // settings.reader.batch_size)
        self.steps = steps_for(settings, int(sampler.sizes.max()))
        self.samples_dropped = index.samples - int(sampler.sizes.sum())
        self.reading = PipelineStats(residency)
        self.prefetched = []

    def take(self, check: Callable[[], None] = lambda: None) -> FrameworkBatch | None:
        check()
        if not self._owed:
            self.close()  # the workers' CPU time and reads are known only once they have ended
            return None
        batch: FrameworkBatch | None = self.next_of(self._source, None)
        if batch is None:
            raise DlioError(f"the framework's loader ended {self._owed} samples early. Did the files change?")
        self._owed -= batch.samples
        self.reading.sample_bytes += batch.sample_bytes
        return batch

    def close(self, *, abort: bool = False) -> None:
        self._source.close()
