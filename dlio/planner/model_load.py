"""What the loading of a model would read and write."""

from contextlib import closing

from dlio.errors import DlioError
from dlio.phases.model_load.architecture import GeneratedModel
from dlio.phases.model_load.checks import check_memory, expected_model, wanted_model
from dlio.phases.model_load.folder import ModelFolder
from dlio.phases.model_load.generation import check_room
from dlio.phases.model_load.patterns import host_memory_bytes
from dlio.phases.model_load.settings import check_keys, check_store, why_ranks_do_not_fit, with_sizes
from dlio.phases.model_load.slices import Partition
from dlio.planner.models import PlannedLoad
from dlio.resources import available_memory_bytes
from dlio.storage import open_backend
from dlio.units import plural
from dlio.workload import Workload


def plan_load(workload: Workload, ranks: int, hosts: int) -> tuple[PlannedLoad, list[str]]:
    """Return a plan's section, and warnings. It reads the headers of a model that exists."""
    check_keys(workload)
    keys = workload.model_load
    parallelism = workload.model.parallelism
    fitting = parallelism.ranks_that_fit(ranks)
    why = why_ranks_do_not_fit(parallelism, ranks)
    warnings = [f"The load is planned for {plural(fitting, 'rank')}: {why}"] if why else []
    with closing(open_backend(keys.folder, workload.storage)) as backend:
        workload = with_sizes(workload, backend)
        folder = ModelFolder(backend, keys.folder)
        state = folder.survey(wanted_model(workload))
        model = expected_model(workload, folder, state, lambda: None)
        try:
            check_store(workload, backend)
            if state.generates:
                check_room(folder, GeneratedModel(workload), state)
            warnings += check_memory(workload, model, -(-fitting // hosts), available_memory_bytes())
        except DlioError as refusal:  # This is only a warning, since the run may be meant for another host.
            warnings.append(f"A run here would be refused: {refusal}")
    partition = Partition(model, parallelism)
    shares = [partition.weight_bytes([rank]) for rank in range(parallelism.replica_ranks)]
    weight_bytes = sum(shares) * (fitting // len(shares))
    return PlannedLoad(
        folder=keys.folder,
        pattern=keys.pattern,
        files=len(model.paths),
        tensors=model.tensors,
        model_bytes=model.tensor_bytes,
        bytes_written=sum(model.sizes) if state.generates else 0,
        ranks=fitting,
        weight_bytes=weight_bytes,
        bytes_read=fitting * sum(model.sizes) if keys.pattern == "eager" else weight_bytes,
        largest_rank_bytes=max(shares),
        largest_rank_ranges=partition.range_count(shares.index(max(shares))),
        memory_bytes=host_memory_bytes(workload, model),
    ), warnings + model.warnings
