"""What a run would do, worked out without writing anything."""

import math

from dlio.dataset.order import deals_files
from dlio.errors import UsageError
from dlio.phases.checkpoint.planning import plan_checkpoints
from dlio.phases.generate import checked_recipe
from dlio.phases.locations import data_backend, store_rules
from dlio.phases.plugin import check_plugin_phases
from dlio.phases.resolving import resolve_reader
from dlio.phases.train.checks import check_counts
from dlio.phases.train.real_step import resolve_step
from dlio.pipeline.frameworks.checks import check_keys, key_warnings
from dlio.planner.dataset_estimate import DatasetEstimate, estimate_dataset
from dlio.planner.memory import Hosts, memory_warnings, plan_memory
from dlio.planner.models import PlannedEvaluation, PlannedIo, PlannedSteps, RunPlan
from dlio.planner.ranks import ranks_needed
from dlio.results.mlperf import size_rule, too_small
from dlio.results.models.run import SizeRule
from dlio.storage.options import ReadOptions
from dlio.units import format_seconds, plural
from dlio.workload import Workload
from dlio.workload.evaluation import evaluated_epochs, evaluating, for_evaluation, of_evaluation
from dlio.workload.keys import completed
from dlio.workload.keys.checkpoint import runs_alone
from dlio.workload.keys.real_model import is_real
from dlio.workload.times import TimeDistribution
from dlio.workload.unused_keys import unused_in_any_run, unused_without_training

__all__ = ["Hosts", "least_files_for_mlperf", "plan"]


def _step_seconds(workload: Workload) -> float | None:
    return None if is_real(workload) else TimeDistribution.of(workload, "train.computation_time").drawn_mean()


def _steps(estimate: DatasetEstimate, epochs: int) -> PlannedSteps:
    steps = epochs * estimate.steps_per_epoch
    step_seconds = _step_seconds(estimate.workload)
    epoch_samples = int(estimate.rank_samples.sum())
    return PlannedSteps(
        epochs=epochs,
        steps_per_epoch=estimate.steps_per_epoch,
        steps=steps,
        samples=epochs * epoch_samples,
        samples_dropped=epochs * (estimate.dataset.samples - epoch_samples),
        compute_seconds=None if step_seconds is None else steps * step_seconds,
    )


def _io(estimate: DatasetEstimate, epochs: int) -> PlannedIo:
    reader = estimate.workload.reader
    if reader.data_loader == "synthetic":
        return PlannedIo(bytes_read=0, bytes_per_second_needed=None)
    dataset_bytes = round(estimate.dataset.bytes * estimate.read_share)
    epoch_bytes = dataset_bytes * int(estimate.rank_samples.sum()) // estimate.dataset.samples
    reading_epochs = min(epochs, 1) if reader.read_type == "memory" else epochs
    step_seconds = _step_seconds(estimate.workload)
    needed = epoch_bytes / estimate.steps_per_epoch / step_seconds if epoch_bytes and step_seconds else None
    return PlannedIo(bytes_read=reading_epochs * epoch_bytes, bytes_per_second_needed=needed)


def _add_evaluation(planned: RunPlan, workload: Workload) -> None:
    epochs = len(evaluated_epochs(workload))
    if not epochs and not (workload.workflow.generate_data and workload.dataset.num_files_eval):
        return
    with evaluating():
        estimate = estimate_dataset(for_evaluation(workload), planned.ranks if epochs else 1)
    planned.warnings += of_evaluation(estimate.warnings, planned.warnings)
    steps = _steps(estimate, epochs)
    planned.evaluation = steps.extended(PlannedEvaluation, dataset=estimate.dataset, io=_io(estimate, epochs))


def _reader_warnings(workload: Workload) -> list[str]:
    backend = data_backend(workload)
    warnings = []
    if workload.reader.use_framework_loader:
        check_keys(backend, workload.loader_settings)
        warnings += key_warnings(workload.loader_settings)
        warnings.append("The bytes read and the memory are those of dlio's own pool. A framework's loader takes more.")
    try:
        backend.check_reading(ReadOptions.of(workload.loader_settings))
    except UsageError as refusal:  # This is only a warning, since the run may be meant for another host.
        warnings.append(f"A run here would be refused: {refusal}")
    return warnings


def _size_rule(estimate: DatasetEstimate, ranks: int, hosts: Hosts) -> SizeRule:
    memory_bytes = hosts.number * hosts.memory_bytes
    dataset = estimate.dataset
    return size_rule(estimate.workload.loader_settings, ranks, memory_bytes, dataset.samples, dataset.files)


def least_files_for_mlperf(workload: Workload, ranks: int, hosts: Hosts) -> int:
    """Return the fewest files that meet MLPerf Storage's size rule. Ranks that take whole files get as many each."""
    if not workload.workflow.train and not workload.workflow.makes_dataset:
        raise UsageError(
            "the size rule is for a dataset, and this workload has none. Leave out --hosts and --host-memory."
        )
    estimate = estimate_dataset(workload, 1)
    files = _size_rule(estimate, ranks, hosts).least_files
    keys = {"dataset.num_files_train": max(files, ranks), "reader.file_access": workload.reader.file_access}
    enlarged = resolve_reader(completed(estimate.workload, keys), ranks)
    return -(-files // ranks) * ranks if deals_files(enlarged.loader_settings, ranks) else files


def _counted_out(workload: Workload, ranks: int) -> tuple[Workload, list[str]]:
    """Return the workload with a number of epochs in place of any `train.duration`, and a warning that says so."""
    duration = workload.train.duration
    if not duration:
        return workload, []
    epochs = 1
    basis = "one pass of its work, which it repeats"
    if workload.workflow.train and (step_seconds := _step_seconds(workload)):
        epochs = math.ceil(duration / (step_seconds * estimate_dataset(workload, ranks).steps_per_epoch))
        basis = f"the {plural(epochs, 'epoch')} that it begins if it never waits for data"
    warning = f"The run lasts for the {format_seconds(duration)} of train.duration. The plan is of {basis}."
    return completed(workload, {"train.duration": None, "train.epochs": epochs}), [warning]


def plan(workload: Workload, ranks: int | None, hosts: Hosts) -> RunPlan:
    """Return the bytes, steps and memory of a run. With no `ranks`, it has one a host, or what its model needs."""
    check_counts(workload)
    check_plugin_phases(workload)
    if workload.workflow.makes_dataset:
        checked_recipe(workload)
    ranks = ranks or ranks_needed(workload, hosts.number)
    workload = resolve_step(workload)
    asked = workload
    workload, duration_warnings = _counted_out(workload, ranks)
    workflow = workload.workflow
    planned = RunPlan(ranks=ranks, hosts=hosts.number, accelerators=ranks * workload.train.accelerators_per_rank)
    unused_keys = [] if workflow.train else unused_without_training(workload, store_rules(workload))
    steps_per_epoch = 0
    if workflow.train or workflow.makes_dataset or not (runs_alone(workload) or workflow.has_inference):
        estimate = estimate_dataset(workload, ranks)
        epochs = workload.train.epochs if workflow.train else 0
        steps_per_epoch = estimate.steps_per_epoch if workflow.train else 0
        planned.warnings = estimate.warnings + unused_keys + _reader_warnings(estimate.workload)
        planned.warnings += memory_warnings(estimate, ranks, hosts)
        planned.dataset = estimate.dataset
        planned.memory = plan_memory(estimate, ranks, hosts)
        planned.train = _steps(estimate, epochs)
        planned.io = _io(estimate, epochs)
        _add_evaluation(planned, workload)
        if workload.metric.size_rule:
            planned.size_rule = _size_rule(estimate, ranks, hosts)
            planned.warnings += too_small(planned.size_rule, estimate.dataset.samples)
        workload = estimate.workload
    else:
        planned.warnings = unused_keys
    planned.checkpoint, checkpoint_warnings = plan_checkpoints(workload, ranks, steps_per_epoch)
    planned.warnings += checkpoint_warnings
    if workflow.kv_cache:
        from dlio.planner.kv_cache import plan_kv_cache

        planned.kv_cache, cache_keys, cache_warnings = plan_kv_cache(workload, ranks, hosts)
        planned.warnings += cache_warnings
        workload = completed(workload, {"kv_cache": cache_keys})
    if workflow.model_load:
        from dlio.planner.model_load import plan_load

        planned.model_load, load_warnings = plan_load(workload, ranks, hosts.number)
        planned.warnings += load_warnings
    if workflow.replay:
        from dlio.planner.replay import plan_replay

        planned.replay, replay_warnings = plan_replay(asked, ranks)
        planned.warnings += replay_warnings
    planned.warnings += [f"The plan leaves out phases.{name}, which a plug-in adds." for name in workload.phases]
    planned.warnings += unused_in_any_run(asked) + duration_warnings
    workload = completed(workload, {"train.duration": asked.train.duration, "train.epochs": asked.train.epochs})
    planned.workload = workload.to_json()
    return planned
