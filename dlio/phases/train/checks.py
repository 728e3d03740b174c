"""What training refuses before its long work."""

from collections.abc import Sequence

from dlio._native.columns import Ints
from dlio.cluster import Cluster
from dlio.dataset.order import dealt, delivered, steps_for
from dlio.errors import UsageError
from dlio.phases.generate import checked_recipe
from dlio.phases.locations import data_backend
from dlio.phases.resolving import check_comparable, resolve_recipe
from dlio.pipeline.frameworks.checks import check_keys, check_packages
from dlio.pipeline.pipeline import check_host_support
from dlio.pipeline.sizing import SizingInputs, beyond_memory, for_all_accelerators, memory_share
from dlio.workload import Workload
from dlio.workload.loader_settings import LoaderSettings
from dlio.workload.unused_keys import without_reading

MOST_EPOCHS = 10**6


def check_counts(workload: Workload) -> None:
    """Refuse the counts that no host can run."""
    if workload.workflow.train and workload.train.epochs > MOST_EPOCHS:
        raise UsageError(
            f"train.epochs is {workload.train.epochs:,}, beyond the limit of {MOST_EPOCHS:,}. "
            "Ask for fewer epochs of a larger dataset, or set train.duration."
        )
    for_all_accelerators(workload.loader_settings)  # It refuses too many threads for a rank.


def check_reading(workload: Workload, hosts: Sequence[str]) -> None:
    """Refuse a way of reading that cannot work with any dataset."""
    backend = data_backend(workload)
    if workload.reader.use_framework_loader:
        check_keys(backend, workload.loader_settings)
    check_host_support(backend, workload.loader_settings, hosts)


def steps_of_epoch(settings: LoaderSettings, sizes: Ints) -> int:
    """Return the steps of an epoch in which the ranks take so many samples, and refuse one that has none."""
    if not (steps := steps_for(settings, int(sizes.max()))):
        raise UsageError(
            "reader.drop_last leaves nothing: a rank has less than one step's samples. "
            f"Use a smaller {settings.batch_size_key} or more samples, or set reader.drop_last=false."
        )
    return steps


def check_dataset_to_come(workload: Workload, cluster: Cluster) -> int:
    """Refuse, before it is generated, a dataset that the workload could not read. Return the steps of an epoch."""
    recipe = checked_recipe(workload)
    ranks = cluster.size
    files = recipe.num_files_train
    if workload.reader.data_loader == "synthetic":
        workload, _ = without_reading(workload)
    resolved, _ = resolve_recipe(workload, recipe, ranks, files)
    settings = resolved.loader_settings
    check_comparable(resolved, recipe)
    inputs = SizingInputs(recipe.record_length_bytes, 0, recipe.num_samples_per_file, -(-recipe.samples // ranks))
    if excess := beyond_memory(settings, inputs, memory_share(len(cluster.neighbours))):
        raise UsageError(excess)
    if workload.reader.use_framework_loader:
        check_keys(data_backend(resolved), settings)
        check_packages(settings)
    return steps_of_epoch(settings, delivered(settings, dealt(settings, files, recipe.num_samples_per_file, ranks)))
