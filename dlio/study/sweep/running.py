"""Runs a plan's experiments in turn, and counts them."""

import os
import shlex
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from dlio.cluster import connect
from dlio.errors import DlioError, UsageError, failed
from dlio.meters.logfile import FULL, LogFile, log_warning
from dlio.meters.progress import log
from dlio.redaction import holds_secret, redact
from dlio.report.formatting import digits
from dlio.report.record import numbers
from dlio.report.views import parts_of
from dlio.results.models.run import RunResult
from dlio.study.launch.url_files import check_destination, shown
from dlio.study.sweep import process
from dlio.study.sweep.config import Sweep
from dlio.study.sweep.documents import VERSION, DryRun, ReportedRun, RunCounts, StoredRun, SweepIndex, SweepResult
from dlio.study.sweep.experiment import Experiment, digest
from dlio.study.sweep.folder import keep_and_write, read_result, read_run, reset_run_folder, write_stored
from dlio.study.sweep.locking import locked
from dlio.study.sweep.planning import plan
from dlio.study.sweep.resuming import existing_run, new_run
from dlio.study.sweep.table import recognise_table, write_table
from dlio.study.sweep.translators import SweepTranslators
from dlio.units import format_seconds, plural

_SECRET_ON_COMMAND_LINE = (
    "The launch keys put a secret on a command line, which other users of the host can read. "
    "Pass it as runtime.env.NAME."
)


class SweepRunner:
    """Plans a sweep and runs it on this host. After `execute`, even if that raises, `result` tells how far it came."""

    def __init__(self, sweep: Sweep, translators: SweepTranslators, warnings: list[str]) -> None:
        self._sweep = sweep
        self._translators = translators
        self._log_format = translators.new_log_format()
        self._folder = Path(sweep.output)
        planned = plan(sweep, translators)
        self.experiments = planned.experiments
        self.warnings = warnings + planned.warnings
        self._variables = planned.variables
        self._counts = RunCounts(planned=len(self.experiments))
        self._runs = list[ReportedRun]()
        self._began = time.monotonic()
        self._has_lost_a_log = False
        self._oversized_batches: dict[str, int] = {}  # by `_batch_group`, the smallest that ran out of memory
        self._table = None if sweep.table is None else shown(sweep.table)

    def dry_run(self) -> DryRun:
        experiments = [experiment.parameters for experiment in self.experiments]
        return DryRun(experiments=experiments, variables=self._variables, warnings=self.warnings)

    def execute(self) -> None:
        if connect().size > 1:
            raise UsageError("a sweep starts its own ranks. Run it without mpiexec, and set launch.ranks.")
        check_destination(self._sweep.table)
        try:
            self._run_all()
        except OSError as error:
            raise failed("use", error.filename or self._folder, error) from None

    def result(self) -> SweepResult:
        return SweepResult(
            status=self._counts.status(),
            folder=str(self._folder),
            table=self._table,
            seconds=time.monotonic() - self._began,
            counts=self._counts,
            variables=self._variables,
            runs=self._runs,
            warnings=redact(self.warnings),
        )

    def _run_folder(self, experiment: Experiment) -> Path:
        return self._folder / "runs" / experiment.id

    def _run_all(self) -> None:
        active = []
        for experiment in self.experiments:
            if not experiment.status and experiment.policy.action == "simulate":
                line = process.command(experiment, self._run_folder(experiment), self._translators.workload)
                log.info("%s", shlex.join(redact(line)))
            elif experiment.status != "inactive":
                active.append(experiment)
        self._counts.inactive = len(self.experiments) - len(active)
        with locked(self._folder) as lock:
            recognise_table(self._sweep, self._translators.table)
            ids = [experiment.id for experiment in active]
            write_stored(self._folder / "sweep.json", SweepIndex(version=VERSION, variables=self._variables, runs=ids))
            log.info("%s, in %s.", plural(len(active), "active run"), self._folder)
            try:
                for number, experiment in enumerate(active, 1):
                    self._run_or_reuse(experiment, f"[{number}/{len(active)}]", lock)
            except KeyboardInterrupt:
                with suppress(DlioError, OSError):
                    self._write_table()
                raise
            self._write_table()

    def _write_table(self) -> None:
        self._table = write_table(self._sweep, self._runs, self._translators.table, self.warnings)

    def _run_or_reuse(self, experiment: Experiment, position: str, lock: int) -> None:
        run_folder = self._run_folder(experiment)
        existing = existing_run(experiment, run_folder, self._log_format)
        log.info("%s %s", position, experiment.title)
        run = existing or self._attempt(experiment, lock)
        if run.cause == "memory":
            group = _batch_group(experiment)
            batch = experiment.workload.reader.batch_size
            self._oversized_batches[group] = min(batch, self._oversized_batches.get(group, batch))
        result = read_result(run_folder) if run.status == "ok" else None
        rate = result.train.samples_per_second if result and result.train else None
        reported = ReportedRun(**vars(run), existing=bool(existing), samples_per_second=rate)
        self._runs.append(reported)
        self._counts.add(reported)
        log.info("%s %s", " " * len(position), _progress_line(reported, result))

    def _attempt(self, experiment: Experiment, lock: int) -> StoredRun:
        run_folder = self._run_folder(experiment)
        earlier = read_run(run_folder)
        if experiment.log:
            _make_log_folder(Path(experiment.log))
        reset_run_folder(run_folder)
        header, warnings = self._log_format.header(experiment)
        (run_folder / "run.log").unlink(missing_ok=True)  # left by an attempt that started no process
        with closing(LogFile(run_folder / "run.log")) as log_file:
            log_file.write(header)
            run = self._without_process(experiment)
            run = run or process.execute(experiment, run_folder, self._translators.workload, lock, log_file)
            result = read_result(run_folder)
            log_file.write(self._log_format.footer(experiment, run, result))
        # The log is copied only once it is whole. If neither attempt started a process, the earlier copy says the same.
        failure = log_file.failure
        is_repeated = earlier and not run.command and not earlier.command
        if experiment.log and not failure and not (is_repeated and os.path.exists(experiment.log)):
            failure = _copy_log(run_folder / "run.log", Path(experiment.log))
        if failure:
            run = replace(run, log=None)
            self._warn_of_log(failure)
        write_stored(run_folder / "run.json", run)
        if run.status == "ok" and result:
            warnings += self._log_format.mismatches(experiment, result)
        if holds_secret(run.command):
            warnings.append(_SECRET_ON_COMMAND_LINE)
        self.warnings += [text for text in warnings if text not in self.warnings]
        return run.redacted()

    def _without_process(self, experiment: Experiment) -> StoredRun | None:
        """Return the run of an experiment that fails or is skipped before it starts."""
        if experiment.status in ("failed", "skipped"):
            return new_run(experiment, experiment.status, experiment.message)
        limit = self._oversized_batches.get(_batch_group(experiment))
        if limit and experiment.workload.reader.batch_size >= limit and not experiment.policy.ignore_past_errors:
            return new_run(experiment, "skipped", f"a batch of {limit} ran out of memory.")
        return None

    def _warn_of_log(self, failure: str) -> None:
        """Warn only once, since a full disk fails the log of every run."""
        if not self._has_lost_a_log:
            self._has_lost_a_log = True
            self.warnings.append(failure)
            log.warning("%s", failure)


def _batch_group(experiment: Experiment) -> str:
    """Return a hash that is equal for experiments that differ only in their batch size."""
    keys = experiment.keys
    keys["reader"] = keys.get("reader", {}) | {"batch_size": None}
    return digest(keys, experiment.launch.to_json(), experiment.environment)


def _progress_line(run: ReportedRun, result: RunResult | None) -> str:
    text: str = run.status
    if run.existing:
        text += " earlier"
    elif run.seconds:
        text += f" in {format_seconds(run.seconds)}"
    detail = f"{run.samples_per_second:,.1f} samples/s" if run.samples_per_second else run.message
    for view, part in parts_of(result):
        figure = view.figures[0]
        if not detail and (value := numbers(part, f"{view.name}.").get(figure.key)) is not None:
            detail = f"{figure.title} {digits(value * figure.scale)} {figure.unit}"
    return f"{text}: {detail}" if detail else text


def _make_log_folder(path: Path) -> None:
    """Fail on a bad path before the run, and not after it. A full disk is no reason to leave out the run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in FULL:
            raise


def _copy_log(source: Path, path: Path) -> str | None:
    """Return a warning if the copy fails."""
    try:
        keep_and_write(path, source.read_text("utf-8", "replace"))
    except OSError as error:
        return log_warning(path, error)
    except DlioError as error:
        return f"The log is incomplete: {error}"
    return None
