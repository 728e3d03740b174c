"""What a sweep needs in order to read and write other tools' formats. `dlio.compat.sweeps` provides it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from dlio.results.models.run import RunResult
from dlio.study.launch.hosts import HostsReader
from dlio.study.sweep.documents import StoredRun
from dlio.study.sweep.experiment import Experiment, RunPolicy
from dlio.study.sweep.interpolation import ParameterResolver
from dlio.workload import Parameters, WorkloadDialect
from dlio.workload.json_schema import Schema


class ParameterTranslator(Protocol):
    """Gives meaning to the parameters that are neither workload keys nor `launch.*` keys.

    In each method, `written` holds the parameters of one experiment as the user wrote them.
    """

    types: Mapping[str, Any]  # of the parameters that have a default
    policy_names: Sequence[str]  # these say whether to run and not what, so they are no part of a run's id
    title_names: Sequence[str]  # the first that is set gives the title of a run in which nothing is varied
    log_name: str  # the parameter that names the copy of a run's log
    skip_reason_name: str  # the parameter that records why a run was skipped
    without_container: Parameters  # what keeps a run from starting a container by default
    declaration_schema: Schema  # of the mappings that `unwrap` takes for a value

    def unwrap(self, value: Any) -> Any:
        """Return the value itself, where a file wraps it in a declaration."""

    def is_opaque(self, name: str) -> bool:
        """Return whether a mapping under this name is one value, and no section of further parameters."""

    def is_known(self, name: str) -> bool: ...

    def default(self, name: str, written: Parameters) -> Any:
        """Return the value of a name that is not written, or raise KeyError."""

    def implied_names(self, written: Parameters) -> Iterable[str]:
        """Return the names whose defaults are recorded among the experiment's parameters."""

    def policy(self, resolver: ParameterResolver) -> RunPolicy: ...

    def own_keys(self, resolver: ParameterResolver, written: Parameters) -> Parameters:
        """Return the workload keys and `launch.*` keys that the parameters imply."""

    def environment(self, resolver: ParameterResolver, written: Parameters) -> dict[str, str]:
        """Return the variables to add to the run's environment."""


class LogFormat(Protocol):
    """The lines that frame a run's own output in its log. A `result` is None if the run left none."""

    def header(self, experiment: Experiment) -> tuple[str, list[str]]:
        """Return the text that opens the log, and warnings."""

    def footer(self, experiment: Experiment, run: StoredRun, result: RunResult | None) -> str: ...

    def mismatches(self, experiment: Experiment, result: RunResult) -> list[str]:
        """Return a warning for each parameter in the header that a successful run did not live up to."""

    def run_id(self, path: Path) -> str | None:
        """Return the id of the run that wrote a log, or None if the log is missing or cut short."""

    def shows_success(self, experiment: Experiment, path: Path) -> bool:
        """Return whether a log, which another sweep or tool may have written, is of this experiment's success."""


class TableFormat(Protocol):
    """The table with a row for each run."""

    def is_expected(self, runs: Iterable[StoredRun]) -> bool:
        """Return whether these runs get a table even if none was asked for."""

    def text(self, runs: Iterable[tuple[StoredRun, RunResult | None]], variables: Iterable[str]) -> str:
        """Return the table of runs, each with its result."""


@dataclass(frozen=True)
class SweepTranslators:
    """All of a sweep's translators."""

    workload: WorkloadDialect
    parameters: ParameterTranslator
    new_log_format: Callable[[], LogFormat]  # called once for each sweep, so it may cache what it learns of the host
    table: TableFormat
    # Takes a file's text and its name, and returns the sweep's sections and warnings.
    read_xml_sweep: Callable[[str, str], tuple[Parameters, list[str]]]
    read_xml_hosts: HostsReader
