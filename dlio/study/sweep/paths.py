"""Keeps the experiments of a plan from writing to the same log or the same data folder."""

import os
from collections import Counter

from dlio.errors import UsageError
from dlio.formats.recipe import Recipe
from dlio.redaction import redact_text
from dlio.study.sweep.experiment import Experiment, digest
from dlio.workload.evaluation import datasets_of
from dlio.workload.keys import completed


def separate_logs(experiments: list[Experiment], folder: str, log_name: str) -> list[str]:
    """Give each log a path of its own, and return warnings. `log_name` is the parameter that names it."""
    logged = [experiment for experiment in experiments if experiment.log]
    names = {experiment.id: str(experiment.log) for experiment in logged}
    for name in names.values():
        if name.endswith("/") or ("/" in name and os.path.isdir(os.path.expanduser(name))):
            raise UsageError(f"{log_name} names a folder, {name}. Add a file's name.")

    def append_to_name(experiment: Experiment, ending: str) -> None:
        stem, suffix = os.path.splitext(names[experiment.id])
        name = os.path.expanduser(stem) + ending + suffix
        names[experiment.id] = name
        experiment.parameters[log_name] = redact_text(name)
        experiment.log = name if "/" in name else os.path.join(folder, name)

    of_first_repeats = {experiment.log for experiment in logged if experiment.repeat == 1}
    for experiment in logged:
        clashes = experiment.repeat > 1 and experiment.log in of_first_repeats
        append_to_name(experiment, f"_r{experiment.repeat}" if clashes else "")
    counts = Counter(os.path.abspath(str(experiment.log)) for experiment in logged)
    shared = [experiment for experiment in logged if counts[os.path.abspath(str(experiment.log))] > 1]
    for experiment in shared:
        append_to_name(experiment, f"_{experiment.id[:8]}")
    return [f"{len(shared)} runs would share logs, so {log_name} ends in each one's id."] if shared else []


def separate_datasets(experiments: list[Experiment]) -> list[str]:
    """Give subfolders to different datasets with one folder, which generation would refuse. Return warnings."""
    folders: dict[str, dict[str, list[Experiment]]] = {}
    for experiment in experiments:
        if not experiment.status and experiment.workload.workflow.makes_dataset:
            try:
                recipes = [Recipe.of(each.dataset, each.train.seed) for each in datasets_of(experiment.workload)]
            except UsageError as error:
                experiment.fail(str(error))
                continue
            name = f"{recipes[0].format}-{digest(*map(Recipe.identity, recipes))[:8]}"
            folders.setdefault(experiment.workload.dataset.data_folder, {}).setdefault(name, []).append(experiment)
    shared = {folder: datasets for folder, datasets in folders.items() if len(datasets) > 1}
    for folder, datasets in shared.items():
        for name, sharing in datasets.items():
            for experiment in sharing:
                experiment.workload = completed(
                    experiment.workload, {"dataset.data_folder": os.path.join(folder, name)}
                )
    return [f"{len(each)} datasets are generated in {folder}, each in a subfolder." for folder, each in shared.items()]
