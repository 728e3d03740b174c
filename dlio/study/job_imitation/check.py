"""Runs an imitation, and sets its figures beside the job's."""

import json
import os
import subprocess
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

from dlio.documents import Json
from dlio.errors import DlioError, failed
from dlio.study.job_imitation.amounts import NO_SIZES
from dlio.study.job_imitation.figures import figures_of
from dlio.study.job_imitation.models import GIVEN, Check, Figures, Observed
from dlio.study.job_imitation.scanning import SAMPLED_EVENTS
from dlio.study.job_imitation.workload import Draft, nested
from dlio.study.launch.argv import command_line
from dlio.study.launch.binding import launcher_environment
from dlio.study.launch.keys import launch_from
from dlio.traces.model import Events, Op
from dlio.workload import Workload
from dlio.workload.keys import value_of

_TOLERANCE = 0.05  # of the bytes and of the opens
_MEDIAN_FACTOR = 2
_PLACES = ("dataset.data_folder", "checkpoint.checkpoint_folder")


def _read_spans(path: Path) -> Iterator[Json]:
    with path.open("rb") as file:
        for line in file:
            if b'"read"' in line and (span := json.loads(line.strip(b"[], \n"))).get("name") == "read":
                yield span


def _figures(result: Json, trace: Path) -> Figures:
    """The totals are of all ranks. The sizes and the order of requests are rank 0's, from its own trace."""
    rows = array("q")
    lengths = array("q")
    files: dict[str, int] = {}
    for span in _read_spans(trace):
        place = span["args"]
        lengths.append(place["bytes"])
        if len(lengths) <= SAMPLED_EVENTS:
            times = (round(1000 * span["ts"]), round(1000 * span["dur"]))
            file = files.setdefault(place["file"], len(files))
            rows.extend((*times, span["tid"], file, place["offset"], place["bytes"]))
    names = ("start_ns", "duration_ns", "thread", "file", "offset", "result")
    table = np.array(rows).reshape(-1, len(names))
    reads = Events.of(len(table), op=Op.READ, **dict(zip(names, table.T, strict=True)))
    reads.sort()
    parts = [result["io"], *([result["evaluation"]["io"]] if result.get("evaluation") else [])]
    figures = figures_of(
        sum(part["bytes_read"] for part in parts),
        sum(part["opens"] for part in parts),
        NO_SIZES.adding(np.array(lengths)),
        reads,
        result["train"]["au_percent"],
    )
    figures.requests = sum(part["reads"] for part in parts)
    return figures


def _run(keys: Json, ranks: int, overrides: list[str], scratch: Path) -> tuple[Figures, list[str]]:
    (scratch / "workload.yaml").write_text(yaml.safe_dump(keys))
    places = [f"output.folder={scratch / 'output'}", f"profiling.logdir={scratch / 'logs'}", "workflow.profiling=true"]
    launch = launch_from({"launch.ranks": ranks})
    words = ["run", str(scratch / "workload.yaml"), *overrides, *places, "--json", "--log-level=error"]
    command = command_line(launch, words, [], {})
    try:
        ran = subprocess.run(
            command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, env=launcher_environment(launch, {})
        )
    except OSError as error:
        raise failed(f"start the imitation's {ranks} ranks with", command[0], error) from None
    if ran.returncode:
        raise DlioError(f"the imitation's run failed with status {ran.returncode}.")
    result = json.loads(ran.stdout)
    return _figures(result, next(scratch.glob("logs/*/trace-rank0.json"))), result["warnings"]


def _misses(job: Figures, imitation: Figures) -> list[str]:
    misses = [
        name
        for name in ("bytes_read", "opens")
        # One open more or less is as near as a few can get.
        if (wanted := getattr(job, name)) and abs(getattr(imitation, name) - wanted) > max(_TOLERANCE * wanted, 1)
    ]
    medians = sorted(one.median_request_bytes or 0 for one in (job, imitation))
    return misses + ["median_request_bytes"] * (medians[1] > _MEDIAN_FACTOR * medians[0])


def computing_seconds(workload: Workload, ranks: int) -> float:
    """Return about how long the training's steps take, which a run cannot beat."""
    dataset = workload.dataset
    samples = (dataset.num_files_train or 0) * (dataset.num_samples_per_file or 0)
    steps = samples / ranks / workload.reader.batch_size
    train = workload.train
    return train.epochs * min(steps, train.total_training_steps or steps) * train.computation_time


def check(draft: Draft, loaded: Workload, observed: Observed) -> tuple[Check, list[str]]:
    """Run the workload, and return the comparison and the run's warnings.

    Its files go in a temporary folder under the current one, unless they were given a place or a storage root.
    """
    keys = nested(draft.values)
    try:
        folder = tempfile.TemporaryDirectory(prefix="dlio-check-", dir=os.getcwd())
    except OSError as error:
        raise failed("make a folder for the check in", os.getcwd(), error) from None
    with folder as data, tempfile.TemporaryDirectory(prefix="dlio-") as scratch:
        drafted = [key for key in _PLACES if key in draft.values and draft.values[key].reason != GIVEN]
        own = [key for key in drafted if value_of(loaded, key) == draft.values[key].value]
        overrides = [f"{key}={data}/{key.partition('.')[0]}" for key in own]
        imitation, warnings = _run(keys, observed.ranks, overrides, Path(scratch))
    job = observed.extended(Figures)
    job.bytes_read = round(job.bytes_read * draft.scale)
    job.requests = round(job.requests * draft.scale)
    job.opens = job.opens and round(job.opens * draft.opens_scale)
    return Check(job=job, imitation=imitation, misses=_misses(job, imitation)), warnings
