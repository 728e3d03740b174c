"""What a run and a plan both find out before a load: which model it is, and whether its buffers fit."""

from collections.abc import Callable

from dlio.errors import UsageError
from dlio.phases.model_load.architecture import GeneratedModel
from dlio.phases.model_load.discovery import StoredModel, find_model, is_one_file
from dlio.phases.model_load.folder import FolderState, ModelFolder
from dlio.phases.model_load.patterns import host_memory_bytes
from dlio.phases.model_load.slices import Partition
from dlio.units import format_bytes, named, plural
from dlio.workload import Workload
from dlio.workload.keys import changed
from dlio.workload.keys.model_load import SHAPE_KEYS


def wanted_model(workload: Workload) -> GeneratedModel | None:
    """Return the model that the keys describe, if they do."""
    return GeneratedModel(workload) if workload.model.num_layers else None


def expected_model(
    workload: Workload, folder: ModelFolder, state: FolderState, alive: Callable[[], None]
) -> StoredModel:
    """Return the model that a run will load, with its warnings."""
    parallelism = workload.model.parallelism
    if state.generates:
        model = StoredModel.planned(GeneratedModel(workload), folder.place)
    else:
        model = find_model(folder.backend, folder.place, alive, with_config=parallelism.tensor > 1)
    model.warnings += Partition(model, parallelism).warnings()
    is_described = model.generated and workload.model.num_layers and not is_one_file(folder.backend, folder.place)
    if not is_described and (unused := changed(workload, *SHAPE_KEYS)):
        model.warnings.append(f"{folder.place} holds a model already, so these do not shape it: {named(unused)}.")
    return model


def check_memory(workload: Workload, model: StoredModel, ranks_on_host: int, available_bytes: int) -> list[str]:
    """Refuse buffers that do not fit a host's memory. Return warnings."""
    keys = workload.model_load
    needed = ranks_on_host * host_memory_bytes(workload, model)
    if needed > available_bytes:
        remedy = "Use another pattern" if keys.pattern == "eager" else "Lower model_load.transfer_size or read_threads"
        raise UsageError(
            f"model_load.pattern={keys.pattern} holds {format_bytes(needed)} for {plural(ranks_on_host, 'rank')}, on a "
            f"host with {format_bytes(available_bytes)} of memory available. {remedy}, or use more hosts."
        )
    if keys.pattern == "prefetch" and model.tensor_bytes > available_bytes:
        return [
            f"The model does not fit the {format_bytes(available_bytes)} of memory that a host has available, so "
            "prefetched pages may be dropped before they are used."
        ]
    return []
