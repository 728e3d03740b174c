"""The further files of DLIO's output folder, which `mlpstorage` looks for: Hydra's configuration, and each rank's."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from dlio.atomic import json_text, set_aside, write_atomically
from dlio.compat.dlio_benchmark import result_summary
from dlio.documents import Json
from dlio.errors import failed
from dlio.redaction import redact, redact_text
from dlio.results.models.run import RunResult
from dlio.results.models.steps import TrainEpoch

# mlpstorage ignores our exit status, and its report lists a run from its own *_metadata.json alone. It passes over a
# folder that has two such files.
_UNFINISHED = "dlio_unfinished_metadata.json"
_GIB = 2**30


def warnings_under_mlpstorage() -> list[str]:
    warnings = ["This is not an official MLPerf result: dlio ran in place of MLCommons' own DLIO."]
    if "DLIO_DROP_CACHES_TIMEOUT" in os.environ:
        warnings.append("DLIO_DROP_CACHES_TIMEOUT has no effect: dlio evicts only the dataset, and needs no sudo.")
    return warnings


def mark_unfinished(folder: Path) -> None:
    """Keep mlpstorage from reporting the run in `folder`, however it ends, until `mark_finished`."""
    if folder.is_dir():
        text = "This run has failed, or is still going. See dlio.log, and the standard error that mlpstorage kept."
        write_atomically(folder / _UNFINISHED, json_text({"schema": 1, "status": "unfinished", "error": text}))


def mark_finished(folder: Path) -> None:
    with suppress(FileNotFoundError):
        (folder / _UNFINISHED).unlink()


def write_configuration(folder: Path, result: RunResult, words: Sequence[str]) -> None:
    """Write the three files that Hydra leaves. Any that are there already get a number."""
    own = [word for word in words if word.lstrip("+~").startswith("hydra")]
    overrides = [redact_text(word) for word in words if word not in own]
    documents = {
        "config.yaml": {"workload": result.workload},
        "overrides.yaml": overrides,
        "hydra.yaml": {"hydra": {"job": {"name": "dlio"}, "overrides": {"hydra": own, "task": list(overrides)}}},
    }
    try:
        folder.mkdir(exist_ok=True)
        for name, document in documents.items():
            if os.path.lexists(folder / name):
                set_aside(folder / name, folder / name)
            write_atomically(folder / name, yaml.safe_dump(redact(document), sort_keys=False))
    except OSError as error:
        raise failed("write in", folder, error) from None


def _numbered_epochs(result: RunResult) -> dict[str, TrainEpoch]:
    """In a long run, an entry stands for several epochs, and has the number of the last."""
    numbered = {}
    number = 0
    for epoch in result.train.epochs if result.train else ():
        number += epoch.merged
        numbered[str(number)] = epoch
    return numbered


def _epoch_times(result: RunResult) -> Json:
    times: Json = {number: {"duration": epoch.seconds} for number, epoch in _numbered_epochs(result).items()}
    if section := result.checkpoint:
        last = next(reversed(times), "1")
        for kind, transfers in (("save", section.writes), ("load", section.reads)):
            for number, one in enumerate(transfers, 1):
                throughput = one.bytes_per_second and one.bytes_per_second / _GIB
                entry = {"name": one.name, "duration": one.seconds / one.merged, "throughput": throughput}
                times.setdefault(last, {})[f"{kind}_ckpt{number}"] = entry
    return times


def companions(result: RunResult) -> dict[str, Json]:
    """Return `summary.json`, and each rank's two files if the run has measured something to its end."""
    documents = result_summary.companions(result)
    if result.status != "ok" or not documents["summary"]["metric"]:
        return documents
    documents["summary"]["metric"]["official"] = False  # mlpstorage's report shows only the metrics.
    times = _epoch_times(result)
    epochs = {
        number: {"au": {"block1": epoch.au_percent}, "throughput": {"block1": epoch.samples_per_second}}
        for number, epoch in _numbered_epochs(result).items()
    }
    totals = {rank.rank: {"hostname": rank.host, "totals": rank.to_json()} for rank in result.per_rank or ()}
    for rank in range(result.ranks):
        documents[f"{rank}_output"] = epochs | totals.get(rank, {}) | {"official": False}
        documents[f"{rank}_per_epoch_stats"] = times
    return documents
