"""Takes a plan's experiments in turn, and counts them."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from dlio.cluster import connect
from dlio.errors import DlioError, UsageError, failed
from dlio.meters.inventory import inventory
from dlio.meters.logfile import FULL, LogFile, log_warning
from dlio.meters.progress import log
from dlio.redaction import holds_secret, redact
from dlio.study.launch.url_files import check_destination, shown
from dlio.study.sweep import logs, process
from dlio.study.sweep.config import Sweep, load_sweep
from dlio.study.sweep.folder import (
    VERSION,
    finished,
    fresh,
    is_logged_elsewhere,
    keep_and_write,
    locked,
    read_json,
    write_json,
)
from dlio.study.sweep.planning import Experiment, SweepPlan, digest, plan
from dlio.study.sweep.table import recognise_table, write_table
from dlio.units import format_seconds, plural

Document = dict[str, Any]

COUNTS = ("inactive", "existing", "existing_failed", "successful", "failed", "skipped")
_ON_THE_COMMAND_LINE = (
    "The launch keys put a secret on a command line, which other users of the host can read. "
    "Pass it as runtime.env.NAME."
)


def _kind(one: Experiment) -> str:
    """Return what experiments that differ only in their batch have in common."""
    keys = one.keys
    keys["reader"] = keys.get("reader", {}) | {"batch_size": None}
    return digest(keys, one.launch.model_dump(), one.environment)


def _shortfalls(one: Experiment, result: Document) -> list[str]:
    """Return warnings where a run was not what DLBS's parameters say."""
    steps = one.parameters.get("exp.num_batches", 0)
    taken = (result["train"] or {}).get("steps", 0)
    nodes = one.parameters.get("exp.num_nodes", 1)
    hosts = result["hosts"]
    warnings = []
    if taken < steps:
        warnings.append(f"exp.num_batches is {steps}, and the dataset ended after {taken}. Raise train.epochs.")
    if nodes not in (1, hosts):
        warnings.append(f"exp.num_nodes is {nodes}, and it ran on {hosts}. Name the hosts in launch.launcher_args.")
    return warnings


def _check_log(path: Path) -> None:
    """Tell of a bad place before the run, and not after it. A full disk is no reason to leave out the run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in FULL:
            raise


def _copy_log(source: Path, path: Path) -> str | None:
    """Return a warning if that fails."""
    try:
        keep_and_write(path, source.read_text("utf-8", "replace"))
    except OSError as error:
        return log_warning(path, error)
    except DlioError as error:
        return f"The log is incomplete: {error}"
    return None


class SweepRunner:
    """A planned sweep. After `execute`, even if that raises, `document` tells how far it came."""

    def __init__(self, sweep: Sweep, warnings: list[str]) -> None:
        self._sweep = sweep
        self._folder = Path(sweep.output)
        self.plan: SweepPlan = plan(sweep)
        self.experiments = self.plan.experiments
        self.warnings = warnings + self.plan.warnings
        self._counts = Counter[str]()
        self._runs = list[Document]()
        self._began = time.monotonic()
        self._has_lost_a_log = False
        self._too_large: dict[str, int] = {}  # the smallest batch that ran out of memory, for each kind
        self._inventory = cache(inventory)
        self._table = None if sweep.table is None else shown(sweep.table)

    def dry_run(self) -> Document:
        experiments = [one.parameters for one in self.plan.experiments]
        return {"schema": 1, "experiments": experiments, "variables": self.plan.variables, "warnings": self.warnings}

    def document(self) -> Document:
        counts = {"planned": len(self.plan.experiments)} | {name: self._counts[name] for name in COUNTS}
        whole = counts["planned"] == self._counts.total() - counts["existing_failed"]
        status = "interrupted" if not whole else "failed" if counts["failed"] + counts["existing_failed"] else "ok"
        places = {"folder": str(self._folder), "table": self._table, "seconds": time.monotonic() - self._began}
        return {
            "schema": 1,
            "status": status,
            **places,
            "counts": counts,
            "variables": self.plan.variables,
            "runs": self._runs,
            "warnings": redact(self.warnings),
        }

    def _place(self, name: str) -> Path:
        return self._folder / "runs" / name

    def _existing(self, one: Experiment, blank: Document) -> Document | None:
        place = self._place(one.id)
        rerun = one.setting("exp.rerun")
        if one.status == "failed" or (rerun in (True, "always") and not one.status):
            return None
        if run := finished(one, place):
            return None if rerun == "onfail" and run["status"] != "ok" else run
        return blank | {"status": "ok"} if is_logged_elsewhere(one, place) else None

    def _attempt(self, one: Experiment, blank: Document, lock: int) -> Document:
        place = self._place(one.id)
        limit = self._too_large.get(_kind(one))
        earlier = read_json(place / "run.json")
        if one.log:
            _check_log(Path(one.log))
        fresh(place)
        hardware, warnings = ({}, []) if one.status else self._inventory(one.setting("exp.sys_info"))
        heading = one.parameters | hardware | {"results.start_time": logs.stamp(datetime.now())}
        (place / "run.log").unlink(missing_ok=True)  # of an attempt that started no process
        with closing(LogFile(place / "run.log")) as log_file:
            log_file.write(logs.lines(heading))
            if one.status:
                run = blank | {"status": one.status, "message": one.message}
                run["cause"] = "error" if one.status == "failed" else None
            elif limit and one.workload.reader.batch_size >= limit and not one.setting("exp.ignore_past_errors"):
                run = blank | {"status": "skipped", "message": f"a batch of {limit} ran out of memory."}
            else:
                run = blank | process.execute(one, place, lock, log_file)
            result = read_json(place / "result.json")
            log_file.write("\n" + logs.lines(logs.outcome(run, result, one.setting("monitor.timeseries"))))
        # The log goes to its place only when it is whole. One that would only say the same again stays.
        failure = log_file.failure
        is_repeated = earlier and not run["command"] and not earlier["command"]
        if one.log and not failure and not (is_repeated and os.path.exists(one.log)):
            failure = _copy_log(place / "run.log", Path(one.log))
        if failure:
            run["log"] = None
            self._warn_of_log(failure)
        write_json(place / "run.json", run)
        warnings = warnings + (_shortfalls(one, result) if run["status"] == "ok" else [])
        warnings += [_ON_THE_COMMAND_LINE] if holds_secret(run["command"]) else []
        self.warnings += [text for text in warnings if text not in self.warnings]
        return dict(redact(run))

    def _warn_of_log(self, failure: str) -> None:
        """A full disk fails the log of every run, and is told once."""
        if not self._has_lost_a_log:
            self._has_lost_a_log = True
            self.warnings.append(failure)
            log.warning("%s", failure)

    def _settle(self, one: Experiment, position: str, lock: int) -> None:
        blank = {"version": VERSION, "id": one.id, "parameters": one.parameters, "repeat": one.repeat, "log": one.log}
        blank |= dict.fromkeys(("status", "message", "cause", "command", "seconds"))
        existing = self._existing(one, blank)
        log.info("%s %s", position, one.title)
        run = existing or self._attempt(one, blank, lock)
        if run["cause"] == "memory":
            batch = one.workload.reader.batch_size
            self._too_large[_kind(one)] = min(batch, self._too_large.get(_kind(one), batch))
        rate = (read_json(self._place(one.id) / "result.json").get("train") or {}).get("samples_per_second")
        rate = rate if run["status"] == "ok" else None
        self._runs.append(run | {"existing": bool(existing), "samples_per_second": rate})
        self._counts["existing" if existing else run["status"].replace("ok", "successful")] += 1
        self._counts["existing_failed"] += bool(existing) and run["status"] == "failed"
        how = " earlier" if existing else f" in {format_seconds(run['seconds'])}" if run["seconds"] else ""
        said = f"{rate:,.1f} samples/s" if rate else run["message"]
        log.info("%s %s%s%s", " " * len(position), run["status"], how, f": {said}" if said else "")

    def _run_all(self) -> None:
        active = []
        for one in self.plan.experiments:
            if not one.status and one.setting("exp.status") == "simulate":
                log.info("%s", shlex.join(redact(process.command(one, self._place(one.id)))))
            elif one.status != "inactive":
                active.append(one)
        self._counts["inactive"] = len(self.plan.experiments) - len(active)
        with locked(self._folder) as lock:
            recognise_table(self._sweep)
            index = {"version": VERSION, "variables": self.plan.variables, "runs": [one.id for one in active]}
            write_json(self._folder / "sweep.json", index)
            log.info("%s, in %s.", plural(len(active), "active run"), self._folder)
            try:
                for number, one in enumerate(active, 1):
                    self._settle(one, f"[{number}/{len(active)}]", lock)
            except KeyboardInterrupt:
                with suppress(DlioError, OSError):
                    self._table = write_table(self._sweep, self._runs, self.warnings)
                raise
            self._table = write_table(self._sweep, self._runs, self.warnings)

    def execute(self) -> None:
        if connect().size > 1:
            raise UsageError("a sweep starts its own ranks. Run it without mpiexec, and set launch.ranks.")
        check_destination(self._sweep.table)
        try:
            self._run_all()
        except OSError as error:
            raise failed("use", error.filename or self._folder, error) from None


def sweep(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    output: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
) -> Document:
    """Run or resume a sweep, from a file or from a mapping of its sections. Return what `dlio sweep --json` prints.

    A run that fails is counted, and raises nothing.
    """
    study = SweepRunner(*load_sweep(config, output=output))
    if dry_run:
        return study.dry_run()
    study.execute()
    return study.document()
