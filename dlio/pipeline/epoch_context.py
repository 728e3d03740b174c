"""What an epoch reads, and with what."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dlio._native.buffers import Pool
from dlio.dataset.order import Sampler
from dlio.errors import DlioError
from dlio.formats.base import Index
from dlio.formats.recipe import Recipe
from dlio.meters.cache_residency import CacheResidency
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.sizing import Sizing
from dlio.storage.engines.pread import Engine
from dlio.workload.loader_settings import LoaderSettings

if TYPE_CHECKING:
    from dlio.meters.trace import Trace
    from dlio.pipeline.collective_rounds import CollectiveReader
    from dlio.pipeline.range_reader import RangeReader


class FirstWindow:
    """The size with which windows that adapt to the storage's speed begin. Each epoch leaves it for the next."""

    batches = 1


@dataclass(frozen=True, eq=False, repr=False)
class EpochContext:
    """What `Pipeline` hands to the stages of one epoch."""

    index: Index
    recipe: Recipe | None  # Only a generated dataset has one.
    settings: LoaderSettings
    sampler: Sampler
    sizing: Sizing
    first_window: FirstWindow
    pool: Pool
    # Buffers that last for one job or row group have their own pool, or they would use up the windows' large ones.
    job_pool: Pool
    start_engine: Callable[[], Engine]
    block: int  # The block size of O_DIRECT in bytes, or 0 without it.
    residency: CacheResidency
    reads: bool  # False where the samples are already in memory
    keep: Callable[[SampleTable], None] | None  # It is given all that is read and delivered.
    join: Callable[["RangeReader"], "CollectiveReader"] | None  # It is set where ranks read together, in rounds.
    trace: "Trace | None"
    # For each file, the ranges of its decoded data whose row groups are damaged. None: such damage ends the run.
    damaged_groups: dict[int, dict[tuple[int, int], DlioError]] | None
