"""Fills in the `model_load` keys that were left unset, and refuses those that cannot work."""

from dataclasses import replace

from dlio.errors import UsageError
from dlio.meters.mounts import is_remote
from dlio.storage.backend import Backend
from dlio.storage.options import ReadOptions
from dlio.workload import Workload
from dlio.workload.keys import completed
from dlio.workload.keys.checkpoint import Parallelism
from dlio.workload.keys.model_load import MAPPING_PATTERNS

_THREADS = {"parallel": 16, "prefetch": 8}  # as in fastsafetensors, and in vLLM
_MOST_REPLICA_RANKS = 4096
_PARALLEL_REQUEST_BYTES = 4 << 20
_PREFETCH_REQUEST_BYTES = 16 << 20
_OBJECT_GAP_BYTES = 1 << 20  # An object store sends about so much in the time that it takes to begin an answer.


def read_options(workload: Workload) -> ReadOptions:
    """Return how a rank reads its weights. For `prefetch`, that is the part which copies from maps."""
    keys = workload.model_load
    storage = workload.storage
    maps = keys.pattern in MAPPING_PATTERNS
    return ReadOptions(
        engine=storage.engine,
        threads=keys.in_flight,
        transfer_size=None if maps else keys.transfer_size,
        added_latency=storage.added_latency or 0,
        bandwidth_limit=storage.bandwidth_limit or 0,
        direct=bool(keys.odirect),
        mapped=maps,
        sequential=maps,
        mpiio_hints=storage.mpiio_hints,
        section="model_load",
    )


def prefetch_options(workload: Workload) -> ReadOptions:
    """Return how the threads of `prefetch` fill the page cache."""
    keys = workload.model_load
    plain = replace(read_options(workload), mapped=False, sequential=False)
    return replace(plain, threads=keys.read_threads or 1, transfer_size=keys.transfer_size)


def check_keys(workload: Workload) -> None:
    """Refuse keys that contradict each other."""
    keys = workload.model_load
    if keys.pattern in MAPPING_PATTERNS:
        maps = f"model_load.pattern={keys.pattern} copies from memory maps"
        if keys.odirect:
            raise UsageError(f"{maps}, which need the page cache. Leave model_load.odirect unset, or use parallel.")
        if workload.storage.engine != "pread":
            raise UsageError(f"{maps}, so it cannot use storage.engine={workload.storage.engine}. Use parallel.")
    if workload.model.parallelism.replica_ranks > _MOST_REPLICA_RANKS:
        raise UsageError(
            f"a model is loaded in at most {_MOST_REPLICA_RANKS:,} parts. Lower model.parallelism.tensor or pipeline."
        )
    kinds = {device.partition(":")[0] for device in workload.model.device}
    if kinds not in ({"cpu"}, {"cuda"}):
        raise UsageError(
            f"a model cannot be loaded to {','.join(workload.model.device)}. Set model.device to cpu or cuda."
        )


def why_ranks_do_not_fit(parallelism: Parallelism, ranks: int) -> str | None:
    """Say why the model cannot be spread over so many ranks, if it cannot."""
    fitting = parallelism.ranks_that_fit(ranks)
    if fitting == ranks:
        return None
    degrees = f"tensor {parallelism.tensor} x pipeline {parallelism.pipeline}"
    degrees += f" x data {parallelism.data}" if parallelism.data else ""
    needs = f"{fitting:,}" if parallelism.data else f"a multiple of {parallelism.replica_ranks:,}"
    return (
        f"model.parallelism ({degrees}) needs {needs} ranks, not {ranks:,}. "
        f"Start the run with `mpiexec -n {fitting}`, or change those keys."
    )


def check_store(workload: Workload, backend: Backend) -> None:
    """Refuse a way of reading that the store, or this host, does not have."""
    pattern = workload.model_load.pattern
    options = read_options(workload)
    if pattern in MAPPING_PATTERNS:
        backend.check_mounted(f"model_load.pattern={pattern}", "Use parallel or eager.")
    backend.check_reading(options)
    backend.read_engine_class(options).check(options)


def with_sizes(workload: Workload, backend: Backend) -> Workload:
    """Return the workload with the number and the size of its requests filled in."""
    keys = workload.model_load
    found = {"read_threads": _THREADS.get(keys.pattern)}
    if keys.pattern == "parallel":
        found["transfer_size"] = max(_PARALLEL_REQUEST_BYTES, backend.request_bytes)
        if workload.model.parallelism.tensor > 1:  # Otherwise there are no gaps, and a repeat would warn of the key.
            found["gap_bytes"] = _OBJECT_GAP_BYTES if backend.same_on_every_host else 0
    elif keys.pattern == "prefetch":
        found["transfer_size"] = _PREFETCH_REQUEST_BYTES
    unset = {f"model_load.{name}": value for name, value in found.items() if getattr(keys, name) is None}
    return completed(workload, unset)


def suits_odirect(workload: Workload, backend: Backend, path: str) -> bool:
    """Return whether to read with O_DIRECT where `model_load.odirect` is unset.

    The loaders that `parallel` stands for choose it on a local disk. A row-parallel slice is smaller than a page, so
    with tensor parallelism the ranks of a host do better to share the page cache.
    """
    keys = workload.model_load
    if keys.pattern != "parallel" or keys.cache == "keep" or workload.model.parallelism.tensor > 1:
        return False
    options = replace(read_options(workload), direct=True)
    try:
        backend.check_reading(options)
        return not is_remote(backend.kind(path)) and bool(backend.direct_block(path, options))
    except UsageError:
        return False
