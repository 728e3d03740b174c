"""From the keys to the size, the depth and the caching of the requests that move blocks."""

from dataclasses import replace

from dlio.errors import UsageError
from dlio.phases.kv_cache.demand import Demand
from dlio.phases.kv_cache.folder import BlockFolder
from dlio.phases.kv_cache.transfers import MOST_BLOCKS_A_JOB, PAGE_BYTES, TransferOptions
from dlio.storage.backend import Backend
from dlio.storage.options import ReadOptions, WriteOptions
from dlio.workload import Workload
from dlio.workload.keys.storage import scheme_of

_PIECE_BYTES = 2 << 20  # A piece costs a turn of the event loop, which should be small beside reading it.
_LEAST_PIECE_BYTES = 1 << 20
_MOST_PIECE_BYTES = 1 << 30
_USUAL_BUFFER_BYTES = 256 << 20
_LARGEST_PUT_BYTES = 256 << 20
_LEAST_PART_BYTES = 5 << 20


def insists_on_direct(workload: Workload) -> bool:
    """Return whether a key asks for O_DIRECT, so that a file system without it is refused."""
    return workload.reader.odirect if workload.kv_cache.odirect is None else workload.kv_cache.odirect


def transfer_options(workload: Workload, demand: Demand, backend: Backend, *, direct: bool) -> TransferOptions:
    """Return how blocks move, with or without O_DIRECT."""
    keys = demand.keys
    storage = workload.storage
    transfer_size = workload.reader.transfer_size
    share = _USUAL_BUFFER_BYTES // (keys.read_threads + keys.write_threads) & -_LEAST_PIECE_BYTES
    piece_bytes = transfer_size or max(min(_PIECE_BYTES, share), backend.request_bytes)
    has_page_cache = not scheme_of(keys.folder)
    reading = ReadOptions(
        engine=storage.engine,
        threads=keys.read_threads,
        added_latency=storage.added_latency or 0,
        bandwidth_limit=storage.bandwidth_limit or 0,
        direct=direct,
        section="reader" if keys.odirect is None else "kv_cache",
    )
    writing = WriteOptions(
        bandwidth_limit=storage.write_bandwidth_limit or 0,
        # An object store gets a block in one request, as it does from the serving stacks.
        transfer_size=max(demand.block_bytes, _LEAST_PART_BYTES) if demand.block_bytes <= _LARGEST_PUT_BYTES else None,
        direct=direct,
        fsync=keys.pattern == "mlperf",
        drop_behind=has_page_cache and not direct and workload.reader.cache == "evict",
    )
    largest_job_bytes = MOST_BLOCKS_A_JOB * (demand.block_bytes + -demand.block_bytes % PAGE_BYTES)
    piece_bytes = min(piece_bytes, largest_job_bytes, _MOST_PIECE_BYTES)
    return TransferOptions(reading, writing, keys.write_threads, piece_bytes, as_blocks=keys.pattern == "blocks")


def settled_options(workload: Workload, demand: Demand, folder: BlockFolder) -> TransferOptions:
    """Settle whether to use O_DIRECT, which can be tried only once the folder has a file."""
    keys = demand.keys
    backend = folder.backend
    insists = insists_on_direct(workload)
    if insists or (keys.odirect is None and keys.pattern == "blocks" and workload.reader.cache == "evict"):
        options = transfer_options(workload, demand, backend, direct=True)
        try:
            probing = replace(options.reading, transfer_size=options.piece_bytes, section="reader")
            if block := backend.direct_block(folder.lock_path, probing):
                return replace(options, direct_block=block, piece_bytes=options.piece_bytes & -block)
        except UsageError:
            if insists:
                raise
    return transfer_options(workload, demand, backend, direct=False)
