"""Phases that other packages add, through the entry-point group `dlio.phases`."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import ValidationError

from dlio.documents import Model
from dlio.errors import UsageError
from dlio.phases.base import Phase, Run, Stats
from dlio.results.models.run import RunResult
from dlio.workload.entry_points import added, instance
from dlio.workload.keys import Section


class AddedPhase(Phase[Stats]):
    """It runs if the workload has keys under `phases.NAME`. Its part of the result goes under the same name."""

    keys_class: ClassVar[type[Section]]

    def __init__(self, run: Run, name: str) -> None:
        super().__init__(run)
        self.name = name
        self.keys: Any = None  # They are read by `check`.

    def check(self) -> None:
        try:
            self.keys = self.keys_class.model_validate(self.run.workload.phases[self.name])
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, ("phases", self.name, *first["loc"])))
            raise UsageError(f"bad value for {key}: {first['msg']}.") from None

    @abstractmethod
    def part(self, ranks: Sequence[Stats]) -> Model:
        """Return this phase's part of the result, from what each rank counted."""

    def report(self, result: RunResult, ranks: Sequence[Stats] | None) -> None:
        if self.keys:
            result.workload["phases"][self.name] = self.keys.model_dump(mode="json")
        if ranks is not None:
            result.phases[self.name] = self.part(ranks).to_json()


def added_phases(run: Run) -> list[Phase[Any]]:
    """Return those that the workload names, in its order."""
    for name in run.workload.phases:
        if name not in added("phases"):
            raise UsageError(f"phases.{name} is set, but no installed package adds a phase of that name.")
    return [instance("phases", name, AddedPhase, run, name) for name in run.workload.phases]
