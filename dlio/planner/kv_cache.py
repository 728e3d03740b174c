"""What serving from a KV cache would read, write and hold."""

from contextlib import closing

from dlio.errors import DlioError
from dlio.phases.kv_cache.demand import demand_of
from dlio.phases.kv_cache.limits import check_memory, check_space
from dlio.phases.kv_cache.planning import planned_cache
from dlio.planner.memory import Hosts
from dlio.results.models.kv_cache import PlannedKvCache
from dlio.storage import open_backend
from dlio.workload import Workload
from dlio.workload.keys.kv_cache import KvCacheKeys


def plan_kv_cache(workload: Workload, ranks: int, hosts: Hosts) -> tuple[PlannedKvCache, KvCacheKeys, list[str]]:
    """Return a plan's section, the keys with the unset ones filled in, and warnings."""
    demand = demand_of(workload, ranks)
    with closing(open_backend(demand.keys.folder, workload.storage)) as backend:
        planned = planned_cache(workload, demand, backend)
        try:
            check_memory(planned, -(-ranks // hosts.number), hosts.memory_bytes)
            check_space(backend, demand, planned)
        except DlioError as refusal:  # This is only a warning, since the run may be meant for another host.
            demand.warnings.append(f"A run here would be refused: {refusal}")
    return planned, demand.keys, demand.warnings
