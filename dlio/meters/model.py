"""What a real step measured, and the result's `model` section."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio.workload import Workload

Document = dict[str, Any]

_PERCENTILES = (50, 90, 95, 99)
_PROFILE_PARTS = 50
_MOST_TIMES = 1000


@dataclass
class ModelStats:
    """One rank's, without its warm-up."""

    parameters: int | None
    input_shape: tuple[int, ...]
    version: str
    device: str
    device_name: str | None
    threads: int | None
    latencies: "array[float]" = field(default_factory=lambda: array("d"))  # of full batches, in order
    first_loss: float | None = None
    last_loss: float | None = None
    weights_crc: int | None = None

    def blank(self) -> "ModelStats":
        return ModelStats(self.parameters, self.input_shape, self.version, self.device, self.device_name, self.threads)

    def note_loss(self, loss: float) -> None:
        self.last_loss = loss
        if self.first_loss is None:
            self.first_loss = loss


def fingerprint(weights: Iterable[NDArray[Any]]) -> int:
    from isal.isal_zlib import crc32

    crc = 0
    for values in weights:
        crc = crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, crc)
    return crc


def _spread(times: NDArray[np.float64]) -> Document:
    figures = {"mean": times.mean(), "stdev": times.std(), "min": times.min()}
    figures |= {f"p{rank}": np.percentile(times, rank) for rank in _PERCENTILES} | {"max": times.max()}
    return {name: float(value) for name, value in figures.items()}


def _dli(times: NDArray[np.float64], batch: int, train: Document, *, asynchronous: bool) -> Document:
    """`batch` is that of all ranks together."""
    median = float(np.median(times[abs(times - times.mean()) <= 3 * times.std() + 1e-12]))
    return {"latency_seconds": median, "fps": train["samples_per_second"] if asynchronous else batch / median}


def _mean_loss(losses: Iterable[float | None]) -> float | None:
    known = [loss for loss in losses if loss is not None]
    return fmean(known) if known and all(map(math.isfinite, known)) else None


def model_section(
    workload: Workload, ranks: Sequence[ModelStats | None], train: Document
) -> tuple[Document | None, list[str]]:
    """Return the section, and warnings. `train` is the result's."""
    all_stats = [stats for stats in ranks if stats]
    if len(all_stats) < len(ranks):
        return None, []
    keys = workload.model
    first = all_stats[0]
    crcs = {stats.weights_crc for stats in all_stats}
    section = {
        "name": keys.name,
        "framework": workload.framework,
        "framework_version": first.version,
        "phase": workload.train.phase,
        "parameters": first.parameters,
        "input_shape": list(first.input_shape),
        "precision": keys.precision,
        "device": first.device,
        "device_name": first.device_name,
        "threads": first.threads,
        "first_loss": _mean_loss(stats.first_loss for stats in all_stats),
        "last_loss": _mean_loss(stats.last_loss for stats in all_stats),
        "weights_equal": None if None in crcs or len(all_stats) == 1 else len(crcs) == 1,
        "per_rank": [
            {"device": one.device, "last_loss": _mean_loss([one.last_loss]), "weights_crc32": one.weights_crc}
            for one in all_stats
        ],
        **dict.fromkeys(("latency_seconds", "latency_profile", "dlbs", "dli")),
    }
    warnings = []
    times = np.concatenate([np.asarray(stats.latencies) for stats in all_stats])
    if len(times) and train["seconds"]:
        batch = workload.reader.batch_size * len(all_stats)
        rate = train["samples_per_second"]
        section["latency_seconds"] = _spread(times)
        parts = np.array_split(np.sort(times), min(len(times), _PROFILE_PARTS))
        section["latency_profile"] = [float(part.mean()) for part in parts]
        figures = {"effective_batch": batch, "batch_seconds": batch / rate, "throughput": rate}
        section["dlbs"] = figures | {"step_seconds": list(first.latencies[:_MOST_TIMES])}
        section["dli"] = _dli(times, batch, train, asynchronous=bool(keys.requests))
    elif train["samples"]:
        warnings.append("No batch was full, so there is no latency. Use more samples or a smaller reader.batch_size.")
    if section["last_loss"] is None and first.last_loss is not None:
        warnings.append(
            "The loss is not finite, and such numbers can change a step's speed. Lower model.learning_rate."
        )
    if section["weights_equal"] is False:
        warnings.append("The ranks' weights differ at the end, though their gradients were reduced.")
    return section, warnings
