"""What a run refuses before its long work. Start-up is timed, so only a run with checkpoints imports their code."""

from dlio._native.columns import Ints
from dlio.cluster import Cluster
from dlio.dataset.order import dealt, delivered, steps_for
from dlio.dataset.writing import writer_for
from dlio.errors import UsageError
from dlio.formats.recipe import Recipe
from dlio.phases.places import data_backend, store_rules
from dlio.phases.resolving import check_comparable, resolve_recipe
from dlio.pipeline.frameworks.unsupported import check_keys, check_packages
from dlio.pipeline.pipeline import check_host_support
from dlio.pipeline.sizing import SizingInputs, beyond_memory, for_all_accelerators, memory_share
from dlio.storage.file_system.folders import check_writable
from dlio.workload import Workload
from dlio.workload.evaluation import evaluated_epochs, evaluating, for_evaluation
from dlio.workload.keys import completed
from dlio.workload.keys.checkpoint import runs_alone
from dlio.workload.unused_keys import idle_without_training, without_reading

MOST_EPOCHS = 10**6  # the result has figures for each


def check_counts(workload: Workload) -> None:
    """Refuse the counts that no host can run."""
    if workload.workflow.train and workload.train.epochs > MOST_EPOCHS:
        raise UsageError(
            f"train.epochs is {workload.train.epochs:,}, beyond the limit of {MOST_EPOCHS:,}. "
            "Ask for fewer epochs of a larger dataset."
        )
    for_all_accelerators(workload.loader_settings)
    if workload.workflow.generate_data:
        writer_for(Recipe.of(workload.dataset, workload.train.seed)).check_limits()


def check_before_work(workload: Workload, cluster: Cluster) -> tuple[Workload, list[str]]:
    """Every rank calls this. Return the workload, resolved if no discovery will do that, and warnings."""
    workflow = workload.workflow
    resolved = workload
    warnings = list[str]()
    if not workflow.generate_data and not workflow.train and not runs_alone(workload):
        raise UsageError("there is nothing to do: workflow.generate_data and workflow.train are both false.")
    check_counts(workload)
    cluster.first(lambda: check_writable(workload.output.folder, "output.folder"))
    if workflow.train:
        if workload.reader.use_framework_loader:
            check_keys(data_backend(workload), workload.loader_settings)
        check_host_support(data_backend(workload), workload.loader_settings, cluster.hosts)
    else:
        if workflow.generate_data:
            resolved, warnings = resolved_for_generating(workload)
        warnings += idle_without_training(workload, store_rules(workload))
    if workflow.checkpoint if workflow.train else runs_alone(workload):
        from dlio.phases.checkpoint.planning import check_place, check_room

        check_place(workload, cluster)
        warnings += [] if workflow.train else check_room(workload, cluster, 0)
    if workflow.profiling and (workflow.train or runs_alone(workload)):
        where = f"on rank {cluster.rank} ({cluster.hosts[cluster.rank]}), " if cluster.rank else ""
        check_writable(workload.profiling.logdir, f"{where}profiling.logdir")
    if workflow.train and workflow.generate_data:
        _check_to_come(workload, cluster)
        if evaluated_epochs(workload):
            with evaluating():
                _check_to_come(for_evaluation(workload), cluster)
    cluster.sync()
    return resolved, warnings


def resolved_for_generating(workload: Workload) -> tuple[Workload, list[str]]:
    writer = writer_for(Recipe.of(workload.dataset, workload.train.seed))
    writer.check_limits()
    recipe = writer.recipe
    workload = completed(workload, {"workflow.train": False, "reader.collective_groups": None})
    return resolve_recipe(workload, recipe, 1, recipe.num_files_train)


def _check_to_come(workload: Workload, cluster: Cluster) -> None:
    """Refuse, before it is generated, a dataset that the workload could not read."""
    recipe = writer_for(Recipe.of(workload.dataset, workload.train.seed)).recipe
    ranks = cluster.size
    files = recipe.num_files_train
    reads = workload.reader.data_loader != "synthetic"
    resolved, _ = resolve_recipe(workload if reads else without_reading(workload)[0], recipe, ranks, files)
    check_comparable(resolved, recipe)
    shape = SizingInputs(recipe.record_length_bytes, 0, recipe.num_samples_per_file, -(-recipe.samples // ranks))
    if excess := beyond_memory(resolved.loader_settings, shape, memory_share(len(cluster.neighbours))):
        raise UsageError(excess)
    if workload.reader.use_framework_loader:
        check_keys(data_backend(resolved), resolved.loader_settings)
        check_packages(resolved.loader_settings)
    check_steps(
        workload,
        cluster,
        delivered(resolved.loader_settings, dealt(resolved.loader_settings, files, recipe.num_samples_per_file, ranks)),
    )


def check_steps(workload: Workload, cluster: Cluster, sizes: Ints) -> list[str]:
    """Refuse a run that cannot work where the ranks take so many samples an epoch. Return warnings."""
    if not (steps := steps_for(workload.loader_settings, int(sizes.max()))):
        raise UsageError(
            "reader.drop_last leaves nothing: a rank has less than one step's samples. "
            "Use a smaller reader.batch_size or more samples, or set reader.drop_last=false."
        )
    if not workload.workflow.checkpoint or workload.dataset.split != "train":
        return []
    from dlio.phases.checkpoint.planning import check_room

    return check_room(workload, cluster, steps)
