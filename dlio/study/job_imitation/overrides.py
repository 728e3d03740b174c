"""Puts the keys from the command line in an imitation, and adjusts those that were worked out from them."""

import json
from contextlib import suppress

from dlio.study.job_imitation.models import GIVEN, Value, Values, inferred, rounded
from dlio.workload import Parameters, Workload, WorkloadDialect, times
from dlio.workload.keys import value_of
from dlio.workload.loading import flatten

_SIZE = "dataset.record_length_bytes"
_STEPS = "train.total_training_steps"
_SUBFOLDERS = "dataset.num_subfolders_train"
_FILES = "dataset.num_files_train"


def _typed(key: str, text: object, loaded: Workload) -> object:
    """Return a number or a truth value as such, so that the workload and the JSON do not quote it."""
    if isinstance(text, list):
        with suppress(AttributeError, ValueError, TypeError):
            return numbers if tuple(numbers := list(map(json.loads, text))) == value_of(loaded, key) else text
    if isinstance(text, str):
        with suppress(AttributeError, ValueError):  # Labels and other tools' keys are not in `loaded`.
            return value if (value := json.loads(text.lower())) == value_of(loaded, key) else text
    return text


def _adjusted(values: Values, given: Parameters, loaded: Workload) -> Values:
    def number(key: str) -> float:
        value = values[key].value
        assert isinstance(value, int | float)
        return value

    def factor(key: str) -> float:
        return float(value_of(loaded, key) / number(key)) if key in given and number(key) else 1

    adjusted = dict(values)
    for mean in (*times.TIMES, _SIZE):
        key = f"{mean}_stdev"
        if key in values and number(key) and factor(mean) != 1:
            stdev = number(key) * factor(mean)
            adjusted[key] = inferred(round(stdev) if mean == _SIZE else rounded(stdev), "the job's share of the mean")
        is_constant = any(part in given and not value_of(loaded, part) for part in (mean, key))
        if is_constant or f"{mean}_distribution" in given or f"{mean}_shape" in given:
            adjusted.pop(f"{mean}_shape", None)
            adjusted.pop(f"{mean}_distribution", None)
    longer = factor(_FILES) * factor("dataset.num_samples_per_file") / factor("reader.batch_size")
    if _STEPS in values:
        adjusted[_STEPS] = values[_STEPS]._replace(value=max(1, round(number(_STEPS) * longer)))
    if _SUBFOLDERS in values and _FILES in given and value_of(loaded, _FILES) < number(_SUBFOLDERS):
        adjusted[_SUBFOLDERS] = inferred(value_of(loaded, _FILES), "one for each file")
    return adjusted


def overridden(values: Values, overrides: Parameters, loaded: Workload, dialect: WorkloadDialect) -> Values:
    """`loaded` is the workload that `overrides` alone give. They may have any spelling that a workload may."""
    given = dict(flatten(overrides, dialect, ""))
    times.fold(given)
    chosen = {key: Value(_typed(key, value, loaded), "chosen", GIVEN) for key, value in given.items()}
    return _adjusted(values, given, loaded) | chosen
