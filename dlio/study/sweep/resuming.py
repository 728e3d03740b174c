"""Decides whether an earlier run stands for an experiment, so that a sweep resumes where it stopped."""

from dataclasses import replace
from pathlib import Path

from dlio.redaction import is_tagged, redact, redact_text
from dlio.study.sweep.documents import VERSION, RunStatus, StoredRun
from dlio.study.sweep.experiment import Experiment
from dlio.study.sweep.folder import read_result, read_run
from dlio.study.sweep.translators import LogFormat


def new_run(experiment: Experiment, status: RunStatus, message: str | None = None) -> StoredRun:
    """Return the `run.json` of an experiment for which no process has run."""
    return StoredRun(
        version=VERSION,
        id=experiment.id,
        parameters=experiment.parameters,
        repeat=experiment.repeat,
        log=experiment.log,
        status=status,
        message=message,
        cause="error" if status == "failed" else None,
    )


def existing_run(experiment: Experiment, run_folder: Path, log_format: LogFormat) -> StoredRun | None:
    """Return the earlier run that makes it needless to run the experiment, if there is one."""
    rerun = experiment.policy.rerun
    if experiment.status == "failed" or (rerun == "always" and not experiment.status):
        return None
    run = read_run(run_folder)
    if run and _is_finished(run, experiment, run_folder, log_format):
        return None if rerun == "onfail" and run.status != "ok" else _masked(run, experiment)
    if not run_folder.exists() and experiment.log and log_format.shows_success(experiment, Path(experiment.log)):
        return new_run(experiment, "ok")
    return None


def _is_finished(run: StoredRun, experiment: Experiment, run_folder: Path, log_format: LogFormat) -> bool:
    """Return whether the attempt came to its own end, and all of its files are there."""
    if run.id != experiment.id or not run.command or run.cause == "killed":
        return False
    if run.cause == "time_limit" and run.parameters["sweep.time_limit"] != experiment.setting("sweep.time_limit"):
        return False
    if run.status == "ok":
        result = read_result(run_folder)
        if not result or result.status != "ok":
            return False
    # `run.log` is None if the log could not be written, and masked if its path holds a secret.
    log = experiment.log if run.log == redact(experiment.log) else run.log
    if experiment.log and log and log_format.run_id(Path(log)) != experiment.id:
        return False
    # An object store's keys are no part of the id, so only their tags show that the run had other ones.
    pairs = ((value, experiment.parameters.get(name)) for name, value in run.parameters.items())
    return not any(old != new and is_tagged(old) and is_tagged(new) for old, new in pairs)


def _masked(run: StoredRun, experiment: Experiment) -> StoredRun:
    """Mask secrets as the plan does, since dlio 0.1.0 stored them in `run.json`."""
    tags = {name: value for name, value in experiment.parameters.items() if is_tagged(value)}
    message = run.message and redact_text(run.message, foreign=True)
    return replace(run, parameters=run.parameters | tags, message=message).redacted()
