"""A sweep's plan: its experiments with their ids and paths, and what can be said against it before it runs."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dlio.errors import UsageError
from dlio.phases.train.real_step import resolve_step
from dlio.redaction import redact, tagged
from dlio.study.launch.url_files import is_url, shown
from dlio.study.sweep.config import Sweep, flatten
from dlio.study.sweep.expansion import Expander
from dlio.study.sweep.experiment import Experiment, digest
from dlio.study.sweep.interpolation import as_text
from dlio.study.sweep.names import check_conditions, check_labels
from dlio.study.sweep.paths import separate_datasets, separate_logs
from dlio.study.sweep.translators import ParameterTranslator, SweepTranslators
from dlio.units import plural
from dlio.workload import Parameters
from dlio.workload.keys import completed


@dataclass
class SweepPlan:
    """Every experiment of a sweep, inactive ones too, and the names whose values differ among them."""

    experiments: list[Experiment]
    variables: list[str]
    warnings: list[str]


def plan(sweep: Sweep, translators: SweepTranslators) -> SweepPlan:
    """Work out every experiment, and touch nothing."""
    translator = translators.parameters
    if sweep.table:
        _check_table(sweep.table, sweep.output)
    expander = Expander(sweep, translators)
    experiments = expander.experiments()
    active = [experiment for experiment in experiments if experiment.status != "inactive"]
    variables = _varied(sweep, experiments, translator)
    _mask_secrets(experiments, variables)
    _assign_ids(active)
    for experiment in active:
        experiment.title = _title(experiment, variables, translator.title_names, sweep.repeats)
    warnings = check_labels(expander.usage, translators)
    warnings += check_conditions(expander.usage, len(sweep.extensions), translator)
    warnings += separate_logs(active, sweep.output, translator.log_name)
    warnings += separate_datasets(active)
    faults = Counter(experiment.message for experiment in active if experiment.status == "failed")
    if faults and all(experiment.status for experiment in active):
        raise UsageError(next(iter(faults)))
    warnings += [f"{plural(count, 'run')} will fail: {message}" for message, count in faults.items()]
    warnings += _check_steps(active)
    if any("folder" in experiment.keys.get("output", ()) for experiment in active):
        warnings.append(f"output.folder has no effect: each run has its own in {sweep.output}/runs.")
    for experiment in active if sweep.live else ():  # after the ids, so that a watched sweep resumes an unwatched one
        if not experiment.status and not experiment.workload.output.live:
            experiment.workload = completed(experiment.workload, {"output.live": "live.csv"})
    return SweepPlan(experiments, variables, redact(warnings))


def _check_table(table: str, folder: str) -> None:
    if is_url(table):
        is_usable = table.startswith("ftp://")
    else:
        is_usable = not table.endswith("/") and not os.path.isdir(os.path.expanduser(table))
    if not is_usable:
        raise UsageError(f"the table should go to a file or an ftp:// URL, and {shown(table)} is neither.")
    if Path(table).expanduser().resolve() == Path(folder, "sweep.json").resolve():
        raise UsageError(f"{table} holds the sweep's plan. Give the table another name.")


def _varied(sweep: Sweep, experiments: list[Experiment], translator: ParameterTranslator) -> list[str]:
    cases = [case for extension in sweep.extensions for case in extension.cases]
    choices = [flatten({name: value}, translator) for name, values in sweep.variables.items() for value in values]
    names = dict.fromkeys(name for parameters in (*sweep.experiments, *choices, *cases) for name in parameters)
    return [name for name in names if len({str(experiment.parameters.get(name)) for experiment in experiments}) > 1]


def _mask_secrets(experiments: list[Experiment], variables: list[str]) -> None:
    """A secret that is varied gets a tag after its mask, so that its runs can be told apart."""
    masked = redact([(experiment.parameters, experiment.message) for experiment in experiments])
    for experiment, (parameters, message) in zip(experiments, masked, strict=True):
        tags = {name: tagged(parameters[name], experiment.parameters[name]) for name in variables if name in parameters}
        experiment.parameters = parameters | tags
        experiment.message = message


def _keys_in_id(experiment: Experiment) -> Parameters:
    """The default of `checkpoint.fsync` has changed. For stored ids to match, it counts only where true and used."""
    keys = experiment.keys
    checkpoint = keys.pop("checkpoint", {})
    checkpoint.pop("fsync", None)
    workload = experiment.workload
    if workload.checkpoint.fsync and (workload.workflow.checkpoint or "checkpoint.fsync" in experiment.identifying):
        checkpoint["fsync"] = True
    if checkpoint:
        keys["checkpoint"] = checkpoint
    return keys


def _assign_ids(experiments: list[Experiment]) -> None:
    """A run's id is a hash of all that it would do, so a changed configuration never reuses an old run."""
    seen = Counter[str]()
    for experiment in experiments:
        launch = experiment.launch.to_json(with_defaults=False)
        parts = (experiment.identifying, _keys_in_id(experiment), launch, experiment.environment, experiment.repeat)
        content = digest(*parts)
        seen[content] += 1
        experiment.id = digest(content, seen[content])


def _title(experiment: Experiment, variables: list[str], title_names: Sequence[str], repeats: int) -> str:
    parameters = experiment.parameters
    varied = [f"{name}={as_text(parameters[name])}" for name in variables if name in experiment.identifying]
    subjects = [f"{name}={parameters[name]}" for name in title_names if experiment.identifying.get(name)]
    title = " ".join(varied or subjects[:1] or [experiment.id])
    return f"{title} repeat {experiment.repeat}" if repeats > 1 else title


def _check_steps(experiments: list[Experiment]) -> list[str]:
    """Warn of real steps that cannot start. It is no error, since a model's file may be made before its run begins."""
    faults = Counter[str]()
    for experiment in experiments:
        if not experiment.status and not experiment.launch.container:  # a container has files of its own
            try:
                resolve_step(experiment.workload)
            except UsageError as error:
                faults[str(error)] += 1
    return [f"As things stand, {plural(count, 'run')} will fail: {message}" for message, count in faults.items()]
