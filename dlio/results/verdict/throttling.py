"""How much of a run's time the keys that slow the storage on purpose account for."""

from collections.abc import Sequence

from dlio.results.models.io import Io
from dlio.results.models.run import Rank
from dlio.results.verdict.evidence import Evidence
from dlio.workload.keys.storage import StorageKeys

_BINDING = 0.75  # A limit binds from this share of the steps' time on.


def _link_seconds(storage: StorageKeys, ranks: Sequence[Rank]) -> float:
    limit = storage.bandwidth_limit
    return max(rank.bytes_read or 0 for rank in ranks) / limit if limit else 0


def throttling_key(storage: StorageKeys, io: Io, ranks: Sequence[Rank]) -> str | None:
    """Return the key that slows the storage on purpose, if one accounts for half of the reading or more."""
    if not io.reading_seconds or not io.active_seconds or not io.read_seconds.mean:
        return None
    latency = (storage.added_latency or 0) / io.read_seconds.mean
    link = _link_seconds(storage, ranks) / min(io.active_seconds, io.reading_seconds)
    if latency + link < 0.5:
        return None
    return "storage.bandwidth_limit" if link > min(latency, 0.8) else "storage.added_latency"


def slowed_by(run: Evidence) -> str | None:
    return throttling_key(run.settings.storage, run.io, run.ranks)


def _least_seconds(run: Evidence) -> float:
    """Return the time that those keys would make the reads take on a client that costs nothing."""
    if not run.io.reads:
        return 0
    latency = (run.settings.storage.added_latency or 0) * run.io.reads / (run.readers_a_rank * len(run.ranks))
    return max(latency, _link_seconds(run.settings.storage, run.ranks))


def limit_binds(run: Evidence) -> bool:
    """Return whether slowing on purpose explains most of the loss, so that a better client would gain little."""
    least = _least_seconds(run)
    explained = least - run.time.compute_seconds
    binds = least >= _BINDING * run.idle.step_seconds and explained > run.idle.in_steps_seconds / 2
    return binds and bool(slowed_by(run))
