"""The phase that makes the dataset, or reuses a whole one."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dlio.formats.recipe import Recipe
from dlio.phases.base import Phase, RunContext
from dlio.phases.resolving import resolve_recipe
from dlio.results.models.generate import Generate, GeneratedSplit
from dlio.results.models.run import RunResult
from dlio.results.spread import spread
from dlio.workload import Workload
from dlio.workload.evaluation import datasets_of
from dlio.workload.keys import completed

# Start-up is timed, so only a run that generates imports the code for that.
if TYPE_CHECKING:
    from dlio.dataset.generation import Generated

_CHECK_SECONDS = 0.1


def checked_recipe(workload: Workload) -> Recipe:
    """Return the recipe that a workload asks for, or refuse one that cannot be written."""
    from dlio.dataset.writing import writer_for

    writer = writer_for(Recipe.of(workload.dataset, workload.train.seed))
    for one in (writer, *writer.extras.values()):
        one.check_limits()
    return writer.recipe


def resolved_for_generating(workload: Workload) -> tuple[Workload, list[str]]:
    """Complete a workload that only generates. Return it, and warnings."""
    recipe = checked_recipe(workload)
    workload = completed(workload, {"workflow.train": False, "reader.collective_groups": None})
    return resolve_recipe(workload, recipe, 1, recipe.num_files_train)


def _split(made: "Generated") -> GeneratedSplit:
    return GeneratedSplit(
        folder=made.folder,
        files=made.files,
        samples=made.samples,
        bytes=made.bytes,
        reused=made.reused,
        seconds=made.seconds,
        retries=made.retries,
        write_request_seconds=spread(rank.requests for rank in made.writes),
        fsync_seconds=spread(rank.fsyncs for rank in made.writes),
    )


class GeneratePhase(Phase[None]):
    """Makes the files to train on, and then any to evaluate on."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._keeps = run.workload.dataset.keep_files or not run.workload.workflow.train
        self.section: Generate | None = None

    @property
    def wanted(self) -> bool:
        return self.run.workload.workflow.makes_dataset

    def check(self) -> None:
        run = self.run
        if run.workload.workflow.train:  # Discovery will complete the workload.
            checked_recipe(run.workload)
        else:
            run.resolved, warnings = resolved_for_generating(run.workload)
            run.warnings += warnings

    def work(self) -> None:
        from dlio.dataset.generation import generated

        run = self.run
        splits = []
        for workload in datasets_of(run.workload):
            settings = workload.loader_settings
            making = generated(
                settings, run.cluster, run.progress, keep=self._keeps, warn=run.warnings.append, trace=run.trace()
            )
            splits.append(_split(run.stack.enter_context(making)))
        self.section = splits[0].extended(Generate, valid=splits[1] if splits[1:] else None)
        if not all(split.reused for split in splits):
            self._settle(run.workload.dataset.settle_seconds)

    def _settle(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _CHECK_SECONDS))
            self.run.cluster.check()

    def stats(self) -> None:
        """The ranks have shared their figures already."""

    def report(self, result: RunResult, ranks: Sequence[None] | None) -> None:
        result.generate = self.section
        made_here = self.section and not self.section.reused
        if not self._keeps and not made_here and result.status == "ok":
            result.warnings.append("The dataset is kept: dataset.keep_files=false removes only what a run makes.")
