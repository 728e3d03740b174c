"""The phase that writes and restores checkpoints. During training, the loop asks it to write between steps."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from dlio.meters.stats import RankStats
from dlio.phases.base import Phase, RunContext
from dlio.phases.checkpoint.schedule import due_steps
from dlio.phases.pause import Pause
from dlio.results.checkpoints import checkpoint_section, checkpoint_warnings
from dlio.results.models.run import RunResult
from dlio.workload.keys.checkpoint import runs_alone

# Start-up is timed, so only a run with checkpoints imports the rest of this package.
if TYPE_CHECKING:
    from dlio.phases.checkpoint.checkpointer import Checkpointer


class CheckpointPhase(Phase[RankStats]):
    """Its own `work` is what follows any training: the writes of a run without it, and then the restores."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._checkpointer: Checkpointer | None = None
        self.expected_steps: int | None = None  # in an epoch, where the training knows that before its dataset exists

    @property
    def wanted(self) -> bool:
        workflow = self.run.workload.workflow
        return workflow.checkpoint if workflow.train else runs_alone(self.run.workload)

    def check(self) -> None:
        from dlio.phases.checkpoint.planning import check_place, check_room

        run = self.run
        check_place(run.workload, run.cluster)
        if not run.workload.workflow.train:
            run.warnings += check_room(run.workload, run.cluster, 0)
        elif self.expected_steps:
            check_room(run.workload, run.cluster, self.expected_steps)

    def _open(self) -> "Checkpointer":
        from dlio.phases.checkpoint.checkpointer import Checkpointer

        run = self.run
        if not self._checkpointer:
            checkpointer = Checkpointer(run)
            self._checkpointer = run.stack.enter_context(closing(checkpointer))
        return self._checkpointer

    def begin_training(self, steps: int) -> None:
        """Get ready for epochs of so many steps, or refuse them if their checkpoints do not fit."""
        if self.wanted:
            from dlio.phases.checkpoint.planning import check_room

            self.run.warnings += check_room(self.run.workload, self.run.cluster, steps)
            self._open()

    def pauses(self, epoch: int, steps: int) -> Iterator[Pause]:
        """Yield the writes that are due in an epoch."""
        for step in due_steps(self.run.workload, epoch, steps):
            yield Pause(step, "checkpoint", partial(self._open().write, epoch, step))

    def wait_for_background(self) -> None:
        """Wait for any asynchronous write that is under way."""
        if self._checkpointer:
            self._checkpointer.drain()

    def work(self) -> None:
        self._open().finish()

    def stats(self) -> RankStats:
        silences = self.run.cluster.watchdog.silences
        own = [(start, end) for key, start, end in silences if key == "checkpoint.checkpoint_folder"]
        self.run.stats.checkpointing.silences = own
        return self.run.stats

    def report(self, result: RunResult, ranks: Sequence[RankStats] | None) -> None:
        if ranks is None:
            return
        workload = self.run.workload
        result.checkpoint = checkpoint_section(workload.checkpoint, ranks, trains=workload.workflow.train)
        result.warnings += dict.fromkeys(warning for rank in ranks for warning in rank.checkpointing.warnings)
        result.warnings += checkpoint_warnings(workload.checkpoint, workload.storage, result.checkpoint)
