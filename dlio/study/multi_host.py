"""One sweep on each of several hosts, at the same time, gathered into one sweep's folder here."""

import os
import time
from collections import Counter
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from pathlib import Path

from dlio.errors import UsageError, failed
from dlio.study.launch.hosts import Host, read_hosts
from dlio.study.launch.package import package_files
from dlio.study.launch.url_files import check_destination, shown
from dlio.study.preflight import preflight
from dlio.study.remote_sweep import Deployment, RemoteSweep
from dlio.study.sweep.config import SweepOptions
from dlio.study.sweep.documents import HOST_KEY, VERSION, DryRun, ReportedRun, RunCounts, SweepIndex, SweepStatus
from dlio.study.sweep.experiment import Experiment
from dlio.study.sweep.folder import read_run, read_stored, write_stored
from dlio.study.sweep.locking import locked
from dlio.study.sweep.planning import plan
from dlio.study.sweep.table import recognise_table, write_table
from dlio.study.sweep.translators import SweepTranslators
from dlio.threads import ThreadPool

_WORST_FIRST = ("interrupted", "failed", "ok")


@dataclass(frozen=True)
class HostPlan:
    """The runs that a host last reported, and the hash of the sweep that it was asked to run."""

    request: str
    variables: list[str]
    runs: list[str]


@dataclass(frozen=True, kw_only=True)
class MultiHostIndex(SweepIndex):
    """The `sweep.json` of a sweep on several hosts."""

    hosts: dict[str, HostPlan] = field(default_factory=dict)
    # The name of the sweep's folder on each host. It is random, so a new folder here begins afresh there.
    on_hosts: str = field(default_factory=lambda: f"sweep-{os.urandom(6).hex()}")


@dataclass(frozen=True)
class HostResult:
    """How one host's sweep ended. The last three fields are None if the host gave no answer."""

    name: str
    status: SweepStatus
    error: str | None = None
    folder: str | None = None
    counts: RunCounts | None = None
    warnings: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class MultiHostResult:
    """What `dlio sweep --hosts --json` prints."""

    schema: int = 1
    status: SweepStatus
    folder: str
    table: str | None
    seconds: float
    counts: RunCounts
    runs: list[ReportedRun]
    hosts: list[HostResult]
    warnings: list[str]


class MultiHostSweep:
    """Runs the whole of a sweep on each host. It has the methods of `SweepRunner`."""

    def __init__(
        self, config: str | None, options: SweepOptions, deployment: Deployment, translators: SweepTranslators
    ) -> None:
        self._translators = translators
        self._began = time.monotonic()
        self.experiments = list[Experiment]()  # filled by `dry_run`
        warnings = list[str]()
        self._remotes = [
            RemoteSweep(host, _config_of(host, config, warnings), options, deployment, translators)
            for host in read_hosts(deployment.hosts, translators.read_xml_hosts, warnings)
        ]
        self.warnings = list(dict.fromkeys(warnings + [text for remote in self._remotes for text in remote.warnings]))
        if len({(remote.sweep.output, remote.sweep.table) for remote in self._remotes}) > 1:
            raise UsageError("the hosts' configurations differ in `output` or `table`. Give --output and --table.")
        self._sweep = self._remotes[0].sweep
        self._folder = Path(self._sweep.output)
        self._table: str | None = None

    def dry_run(self) -> DryRun:
        """Return each host's plan, as it comes out with this machine's files and environment."""
        variables = [HOST_KEY]
        warnings = list(self.warnings)
        for remote in self._remotes:
            planned = plan(remote.as_deployed(), self._translators)
            for experiment in planned.experiments:
                experiment.title = f"{remote.host.name}: {experiment.title}"
                experiment.parameters[HOST_KEY] = remote.host.name
            self.experiments += planned.experiments
            variables += planned.variables
            warnings += planned.warnings
        return DryRun(
            experiments=[experiment.parameters for experiment in self.experiments],
            variables=list(dict.fromkeys(variables)),
            warnings=list(dict.fromkeys(warnings)),
        )

    def execute(self) -> None:
        # A mistyped key should be refused before dlio is installed everywhere.
        for remote in {remote.request: remote for remote in self._remotes}.values():
            preflight(remote.as_deployed(), self._translators)
        check_destination(self._sweep.table)
        try:
            with locked(self._folder):
                self._run_all()
        except OSError as error:
            raise failed("use", error.filename or self._folder, error) from None

    def result(self) -> MultiHostResult:
        counts = Counter[str]()
        runs = []
        hosts = []
        for remote in self._remotes:
            name = remote.host.name
            if result := remote.result:
                counts.update(vars(result.counts))
                runs += result.runs
                hosts.append(HostResult(name, result.status, None, result.folder, result.counts, result.warnings))
            else:
                hosts.append(HostResult(name, "failed" if remote.error else "interrupted", remote.error))
        return MultiHostResult(
            status=min(hosts, key=lambda host: _WORST_FIRST.index(host.status)).status,
            folder=str(self._folder),
            table=self._table,
            seconds=time.monotonic() - self._began,
            counts=RunCounts(**counts),
            runs=runs,
            hosts=hosts,
            warnings=self.warnings,
        )

    def _run_all(self) -> None:
        recognise_table(self._sweep, self._translators.table)
        index = read_stored(self._folder / "sweep.json", MultiHostIndex) or MultiHostIndex(version=VERSION, runs=[])
        write_stored(self._folder / "sweep.json", index)
        (self._folder / "hosts").mkdir(exist_ok=True)
        package = package_files()
        try:
            with ThreadPool(len(self._remotes), "host") as pool:
                sweeps = []
                try:
                    for remote in self._remotes:
                        sweeps.append(pool.submit(remote.execute, package, index.on_hosts))
                    for sweep in sweeps:
                        sweep.result()
                finally:
                    for remote in self._remotes:
                        remote.connection.end()
                    wait(sweeps)  # A host may take longer to stop its run than the pool waits for a thread.
        finally:
            self._gather(index)

    def _gather(self, index: MultiHostIndex) -> None:
        """Write the index and the table of all hosts' runs.

        A host that gave no answer, or was not asked this time, keeps its earlier runs if they are of the same sweep.
        """
        asked = {remote.host.name for remote in self._remotes}
        requests = {remote.request for remote in self._remotes}
        hosts = {name: old for name, old in index.hosts.items() if name not in asked and old.request in requests}
        for remote in self._remotes:
            name = remote.host.name
            if remote.result:
                hosts[name] = HostPlan(remote.request, remote.result.variables, [run.id for run in remote.result.runs])
            elif name in index.hosts and index.hosts[name].request == remote.request:
                hosts[name] = index.hosts[name]
        variables = list(dict.fromkeys([HOST_KEY, *(name for host in hosts.values() for name in host.variables)]))
        ids = [run_id for host in hosts.values() for run_id in host.runs]
        write_stored(self._folder / "sweep.json", replace(index, variables=variables, runs=ids, hosts=hosts))
        if runs := [run for run_id in ids if (run := read_run(self._folder / "runs" / run_id))]:
            self._table = write_table(self._sweep, runs, self._translators.table, self.warnings)


def _config_of(host: Host, config: str | None, warnings: list[str]) -> str | None:
    """Return the file that a host runs. A `config` that ends in / is the folder of the files that the hosts name."""
    if config and config.endswith("/"):
        if not host.config:
            raise UsageError(f"{shown(config)} is a folder, and {host.name} names no configuration in it.")
        return config + host.config.lstrip("/")
    if config and host.config:
        warnings.append(f"All hosts run {shown(config)}, and not the configurations that they name.")
    return config or host.config
