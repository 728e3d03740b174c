"""Phases that other packages add, through the entry-point group `dlio.phases`."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic_core import ValidationError

from dlio.documents import Model
from dlio.errors import UsageError
from dlio.phases.base import Phase, RunContext, Stats
from dlio.results.models.run import RunResult
from dlio.workload import Workload
from dlio.workload.entry_points import added, plugin_class
from dlio.workload.section import Section


class PluginPhase(Phase[Stats]):
    """It runs if the workload has keys under `phases.NAME`. Its part of the result goes under the same name."""

    keys_class: ClassVar[type[Section]]

    def __init__(self, run: RunContext, name: str, keys: Any) -> None:
        super().__init__(run)
        self.name = name
        self.keys = keys  # of the `keys_class`

    @abstractmethod
    def part(self, ranks: Sequence[Stats]) -> Model:
        """Return this phase's part of the result, from what each rank counted."""

    def report(self, result: RunResult, ranks: Sequence[Stats] | None) -> None:
        result.workload["phases"][self.name] = self.keys.to_json()
        if ranks is not None:
            result.phases[self.name] = self.part(ranks).to_json()


def _checked(name: str, values: Mapping[str, object]) -> tuple[type[PluginPhase[Any]], Section]:
    """Return the class of the phase with this name, and its keys."""
    if name not in added("phases"):
        raise UsageError(f"phases.{name} is set, but no installed package adds a phase of that name.")
    kind: type[PluginPhase[Any]] = plugin_class("phases", name, PluginPhase)
    try:
        return kind, kind.keys_class.validated(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ("phases", name, *first["loc"])))
        raise UsageError(f"bad value for {key}: {first['msg']}.") from None


def check_plugin_phases(workload: Workload) -> None:
    """Refuse a phase that is not installed, or its bad keys."""
    for name, values in workload.phases.items():
        _checked(name, values)


def plugin_phases(run: RunContext) -> list[Phase[Any]]:
    """Return those that the workload names, in its order."""
    phases: list[Phase[Any]] = []
    for name, values in run.workload.phases.items():
        kind, keys = _checked(name, values)
        phases.append(kind(run, name, keys))
    return phases
