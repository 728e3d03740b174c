"""What a phase is, and what the phases of one run share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Generic, TypeVar

from dlio.cluster import Cluster
from dlio.meters.progress import Progress
from dlio.meters.stats import RankStats
from dlio.meters.tally import Tally
from dlio.phases.timer import Timer
from dlio.results.models.run import RunResult
from dlio.results.models.system import HostKind
from dlio.workload import Workload

if TYPE_CHECKING:
    from dlio.meters.trace import Trace
    from dlio.phases.profiling import Profilers

Stats = TypeVar("Stats")


class RunContext:
    """One rank's view of a run."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress) -> None:
        self.workload = workload  # as it was asked for
        self.resolved = workload  # with what the phases have found filled in, for the result
        self.cluster = cluster
        self.progress = progress
        self.warnings: list[str] = []
        self.stack = ExitStack()  # It holds what has to last until the last phase has ended.
        self.system: list[HostKind] = []
        self.stats = RankStats()  # Training and checkpoints count into one, since their times interlock.
        self.profilers: Profilers | None = None
        self.tally = Tally()  # A phase puts its measured work on it, for the live figures.
        self.timer = Timer(cluster)  # A phase starts it just before that work.

    def trace(self) -> "Trace | None":
        """Return the run's trace, if it is to have one. The first call starts it, and every rank makes that call."""
        if self.workload.workflow.profiling and not self.profilers:
            from dlio.phases.profiling import Profilers

            self.profilers = Profilers(self.workload, self.cluster)
            self.stack.enter_context(closing(self.profilers.trace))
        return self.profilers.trace if self.profilers else None


class Phase(ABC, Generic[Stats]):
    """One kind of work. Every rank makes one, and calls `check`, `prepare` and `work` if it is `wanted`.

    Each of those calls is made for all phases before the next begins. `stats` and `report` are called on every phase,
    wanted or not.
    """

    def __init__(self, run: RunContext) -> None:
        self.run = run

    @property
    def wanted(self) -> bool:
        """Whether the workload asks for this work."""
        return True

    def other_folders(self) -> dict[str, str]:
        """Return its folders by their keys, if not the dataset's or the checkpoints'. Their mounts are then watched."""
        return {}

    def check(self) -> None:
        """Refuse, with a UsageError, what cannot work. Nothing has been written yet."""
        return

    def prepare(self) -> None:
        """Take what may be missing, such as a GPU, before an earlier phase spends hours."""
        return

    @abstractmethod
    def work(self) -> None:
        """Do the work. Long work calls `run.cluster.check()` now and then, which raises once any rank has failed."""

    @abstractmethod
    def stats(self) -> Stats:
        """Return what this rank has counted, even after a failure. It is pickled and sent to rank 0."""

    @abstractmethod
    def report(self, result: RunResult, ranks: Sequence[Stats] | None) -> None:
        """On rank 0, fill in this phase's part of the result. There are no `ranks` if one of them is stuck."""
