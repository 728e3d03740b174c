"""The result's `model` section, and the warnings that follow from it."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from dlio.meters.model import ModelStats
from dlio.results.models.real_step import BatchThroughput, Latency, RankModel, RealStepFigures, TrimmedLatency
from dlio.results.models.steps import Train
from dlio.workload.keys.real_model import RealModelKeys
from dlio.workload.loader_settings import LoaderSettings

_PROFILE_PARTS = 50
_MOST_TIMES = 1000


def _latency(times: NDArray[np.float64]) -> Latency:
    p50, p90, p95, p99 = np.percentile(times, (50, 90, 95, 99)).tolist()
    return Latency(
        mean=float(times.mean()),
        stdev=float(times.std()),
        min=float(times.min()),
        p50=p50,
        p90=p90,
        p95=p95,
        p99=p99,
        max=float(times.max()),
    )


def _mean_loss(losses: Iterable[float | None]) -> float | None:
    known = [loss for loss in losses if loss is not None]
    return fmean(known) if known and all(map(math.isfinite, known)) else None


def real_step_section(
    keys: RealModelKeys, framework: str | None, settings: LoaderSettings, ranks: Sequence[ModelStats], train: Train
) -> RealStepFigures:
    first = ranks[0]
    checksums = {stats.weights_crc for stats in ranks}
    section = RealStepFigures(
        name=keys.name,
        framework=framework,
        framework_version=first.version,
        framework_build=first.build,
        python=first.python,
        phase=settings.train.phase,
        parameters=first.parameters,
        input_shape=list(first.input_shape),
        precision=keys.precision if first.knows_precision or "precision" in keys.given else None,
        device=first.device,
        device_name=first.device_name,
        threads=first.threads,
        first_loss=_mean_loss(stats.first_loss for stats in ranks),
        last_loss=_mean_loss(stats.last_loss for stats in ranks),
        weights_equal=None if None in checksums or len(ranks) == 1 else len(checksums) == 1,
        per_rank=[
            RankModel(device=stats.device, last_loss=_mean_loss([stats.last_loss]), weights_crc32=stats.weights_crc)
            for stats in ranks
        ],
    )
    times = np.concatenate([np.asarray(stats.latencies) for stats in ranks])
    rate = train.samples_per_second
    if len(times) and rate:
        batch = settings.reader.batch_size * len(ranks)
        parts = np.array_split(np.sort(times), min(len(times), _PROFILE_PARTS))
        trimmed_median = float(np.median(times[abs(times - times.mean()) <= 3 * times.std() + 1e-12]))
        section.latency_seconds = _latency(times)
        section.latency_profile = [float(part.mean()) for part in parts]
        section.dlbs = BatchThroughput(
            effective_batch=batch,
            batch_seconds=batch / rate,
            throughput=rate,
            step_seconds=list(first.latencies[:_MOST_TIMES]),
        )
        section.dli = TrimmedLatency(
            latency_seconds=trimmed_median, fps=rate if keys.requests else batch / trimmed_median
        )
    return section


def real_step_warnings(section: RealStepFigures, first_rank: ModelStats, train: Train) -> list[str]:
    warnings = []
    if section.latency_seconds is None and train.samples:
        warnings.append("No batch was full, so there is no latency. Use more samples or a smaller reader.batch_size.")
    if section.last_loss is None and first_rank.last_loss is not None:
        warnings.append(
            "The loss is not finite, and such numbers can change a step's speed. Lower model.learning_rate."
        )
    if section.weights_equal is False:
        warnings.append("The ranks' weights differ at the end, though their gradients were reduced.")
    return warnings
