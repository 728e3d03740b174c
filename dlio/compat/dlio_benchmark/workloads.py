"""What DLIO's workload files spell differently: older key names, Hydra's `${...}`, and values with special meanings."""

import os
import re
from datetime import datetime
from functools import partial
from typing import Any

from dlio.compat.dlio_benchmark import mlperf_keys, mlperf_places, mlperf_readers
from dlio.errors import UsageError
from dlio.workload import Parameters, WorkloadDialect
from dlio.workload.keys import value_of
from dlio.workload.keys.storage import SECRET_KEYS
from dlio.workload.schema import Workload, declared_keys

_KEY_ALIASES = {
    "dataset.record_length": "dataset.record_length_bytes",
    "dataset.record_length_stdev": "dataset.record_length_bytes_stdev",
    "dataset.record_length_resize": "dataset.record_length_bytes_resize",
    "dataset.hdf5.chunk_dims": "dataset.chunk_dims",
    "dataset.hdf5.max_shape": "dataset.max_shape",
    "dataset.hdf5.num_dset_per_record": "dataset.num_dset_per_record",
    "model": "model.name",
    "model.model_size": "model.model_size_bytes",
    "checkpoint.model_size": "model.model_size_bytes",
    "checkpoint.num_layers": "model.num_layers",
    "checkpoint.layer_parameters": "model.layer_parameters",
    "checkpoint.optimization_groups": "model.optimization_groups",
    "checkpoint.tensor_parallelism": "model.parallelism.tensor",
    "checkpoint.pipeline_parallelism": "model.parallelism.pipeline",
    "output.metric.exclude_start_steps": "metric.exclude_start_steps",
    "output.metric.exclude_end_steps": "metric.exclude_end_steps",
    **mlperf_keys.KEY_ALIASES,
}
_REFUSED_KEYS = {
    **dict.fromkeys(("reader.reader_classname", "reader.data_loader_sampler"), mlperf_keys.OWN_CLASSES),
    **mlperf_keys.REFUSED_KEYS,
}
_REFERENCE_PREFIXES = ("workload.", "now:", "oc.env:")
_REFERENCE = re.compile(r"\$\{(" + "|".join(map(re.escape, _REFERENCE_PREFIXES)) + r")([^{}]*)\}")


def _interpolate(values: Parameters) -> None:
    """Fill in Hydra's `${workload.KEY}`, `${now:FORMAT}` and `${oc.env:NAME,DEFAULT}`."""
    now = datetime.now()

    def resolved(key: str, referrers: tuple[str, ...]) -> Any:
        if key in referrers:
            raise UsageError(f"{key} refers to itself, through ${{workload.{key}}} in {referrers[-1]}.")
        value = values.get(key)
        if not isinstance(value, str):
            return value_of(Workload(), key) if value is None else value
        if whole := _REFERENCE.fullmatch(value):
            return meaning(whole, (*referrers, key))
        return _REFERENCE.sub(lambda match: str(meaning(match, (*referrers, key))), value)

    def meaning(match: re.Match[str], referrers: tuple[str, ...]) -> Any:
        kind, text = match.groups()
        if kind == "now:":
            return now.strftime(text)
        if kind == "oc.env:":
            name, comma, default = text.partition(",")
            value = os.environ.get(name.strip(), default.strip(" '\"") if comma else None)
        else:
            key = _KEY_ALIASES.get(text, text)
            value = resolved(key, referrers) if key in dict(declared_keys()) and key not in SECRET_KEYS else None
        if value is None:
            raise UsageError(f"{referrers[-1]} refers to {match[0]}, which is not set.")
        return value

    values |= {key: resolved(key, ()) for key, value in values.items() if isinstance(value, str) and "${" in value}


def _translate(values: Parameters, *, under_mlpstorage: bool = False) -> list[str]:
    """Replace the values that stand for other keys, and return warnings."""
    texts = {key: str(value).strip().lower() for key, value in values.items() if isinstance(value, str | int)}
    if texts.get("dataset.format") == "synthetic":
        values |= {"dataset.format": None, "reader.data_loader": "synthetic"}
    if texts.get("reader.computation_threads") == "0":
        values["reader.computation_threads"] = None
    has_no_workers = texts.get("reader.read_threads") == "0" and "reader.data_loader" in texts
    if has_no_workers:
        values["reader.read_threads"] = 1
    warnings = mlperf_keys.translate(values)
    warnings += mlperf_readers.translate(values, under_mlpstorage=under_mlpstorage)
    # A DataLoader with no workers reads between the steps, unless the fork's reader has threads of its own.
    if has_no_workers and texts["reader.data_loader"] == "pytorch" and values["reader.read_threads"] == 1:
        values.setdefault("train.overlap", False)
    return warnings + mlperf_places.translate(values)


DIALECT = WorkloadDialect(
    name="DLIO",
    key_aliases=_KEY_ALIASES,
    section_aliases={"data_reader": "reader"},
    refused_keys=_REFUSED_KEYS,
    foreign_keys=mlperf_keys.FOREIGN_KEYS | mlperf_readers.FOREIGN_KEYS,
    special_values={
        "dataset.format": ("synthetic",),
        "reader.read_threads": (0,),
        "reader.computation_threads": (0,),
        "storage.storage_type": mlperf_places.STORAGE_TYPES,
    },
    reference_prefixes=_REFERENCE_PREFIXES,
    environment_reference="${{oc.env:{}}}",
    interpolate=_interpolate,
    translate=_translate,
)
# Under mlpstorage, a workload is the fork's even if it has none of the fork's own keys.
MLPSTORAGE_DIALECT = DIALECT._replace(translate=partial(_translate, under_mlpstorage=True))
