"""How much a rank's cache may hold, and the refusal of one that does not fit the storage or the memory."""

from dataclasses import dataclass

from dlio.cluster import Cluster
from dlio.errors import DlioError, NoRoomError
from dlio.meters.mounts import is_remote
from dlio.phases.kv_cache.cache import NO_LIMIT
from dlio.phases.kv_cache.demand import Demand
from dlio.results.models.kv_cache import PlannedKvCache
from dlio.storage.backend import Backend
from dlio.units import format_bytes, plural

_USABLE_SHARE = 0.95  # of the free space, for a cache with no capacity


@dataclass(frozen=True)
class CacheLimits:
    """What one rank's cache may hold."""

    capacity_bytes: int  # It evicts to keep within this.
    space_bytes: int  # It fails rather than grow past this.


def ranks_sharing_space(demand: Demand, backend: Backend, cluster: Cluster) -> int:
    """Return how many ranks write to the same storage as this one."""
    if is_remote(backend.kind(backend.place)):
        return demand.serving_ranks
    return max(1, sum(rank < demand.serving_ranks for rank in cluster.neighbours))


def limits_of(demand: Demand, backend: Backend, cluster: Cluster) -> CacheLimits:
    """Return this rank's share of `kv_cache.capacity_bytes`, or else of the space that is free now."""
    keys = demand.keys
    if keys.capacity_bytes:
        return CacheLimits(keys.capacity_bytes // demand.serving_ranks, NO_LIMIT)
    if not (free_bytes := backend.free_bytes(keys.folder)):
        return CacheLimits(NO_LIMIT, NO_LIMIT)
    share_bytes = int(_USABLE_SHARE * free_bytes) // ranks_sharing_space(demand, backend, cluster)
    usable_bytes = max(share_bytes * demand.block_bytes // demand.stored_block_bytes, demand.block_bytes)
    return CacheLimits(usable_bytes if keys.pattern == "mlperf" else NO_LIMIT, usable_bytes)


def check_space(backend: Backend, demand: Demand, planned: PlannedKvCache, share: float = 1) -> None:
    """Refuse a cache of which this `share` does not fit the folder."""
    size = max(round((planned.space_bytes or 0) * share), demand.stored_block_bytes)
    try:  # The size has the files' padding in it already, so the space and the inodes are checked apart.
        backend.check_space(backend.place, "the KV cache", size, files=0)
        backend.check_space(backend.place, "the KV cache", 0, files=size // demand.stored_block_bytes)
    except DlioError as error:
        raise NoRoomError(f"{error} kv_cache.capacity_bytes sets the cache's size.") from None


def check_memory(planned: PlannedKvCache, ranks_on_host: int, memory_bytes: int) -> None:
    """Refuse tiers and buffers that do not fit a host with so much memory."""
    if (needed := ranks_on_host * planned.memory_bytes_per_rank) > memory_bytes:
        raise NoRoomError(
            f"the memory tiers and buffers of {plural(ranks_on_host, 'rank')} need {format_bytes(needed)}, and this "
            f"host has {format_bytes(memory_bytes)}. Lower kv_cache.memory_bytes or reader.transfer_size."
        )
