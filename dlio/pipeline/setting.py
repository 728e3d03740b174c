"""What an epoch reads, and with what."""

from collections.abc import Callable
from dataclasses import dataclass

from dlio._native.buffers import Pool
from dlio.dataset.order import Share
from dlio.formats.base import Index
from dlio.formats.recipe import Recipe
from dlio.metrics.tally import Caching
from dlio.pipeline.rounds import Rounds
from dlio.pipeline.sizing import Sizing
from dlio.pipeline.supply import Supply
from dlio.workload import Workload


@dataclass(frozen=True)
class Setting:
    index: Index
    recipe: Recipe | None  # of a generated dataset
    workload: Workload
    share: Share
    sizing: Sizing
    pool: Pool
    block: int  # of O_DIRECT, or 0
    caching: Caching
    join: Callable[[Supply], Rounds] | None  # gives this rank's part in reading that ranks do together
