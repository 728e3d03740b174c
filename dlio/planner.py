"""What a run would do, worked out without writing anything."""

import os
from typing import Any, NamedTuple

from dlio._native.columns import Ints
from dlio.cluster import Cluster
from dlio.dataset.manifest import MANIFEST
from dlio.dataset.order import Sampler, ShuffleSeeds, deals_files, dealt, delivered, steps_for
from dlio.dataset.writing import expected_bytes, writer_for
from dlio.errors import UsageError
from dlio.formats.recipe import Recipe
from dlio.phases.checkpoint.planning import plan_checkpoints, ranks_needed
from dlio.phases.discovery import discover
from dlio.phases.places import data_backend, store_rules
from dlio.phases.resolving import is_described, rereading, resolve_reader, resolve_recipe
from dlio.phases.train.checks import check_counts
from dlio.phases.train.real_step import resolve_step
from dlio.pipeline.frameworks.unsupported import check_keys, key_warnings
from dlio.pipeline.pipeline import collective_groups
from dlio.pipeline.shuffle import PINNED_PER_BYTE
from dlio.pipeline.sizing import (
    ROUNDS_AT_ONCE,
    SAMPLE_OVERHEAD_BYTES,
    SizingInputs,
    beyond_memory,
    for_all_accelerators,
    size_pipeline,
)
from dlio.results.mlperf import size_rule, too_small
from dlio.storage.options import ReadOptions
from dlio.units import format_bytes
from dlio.workload import Workload
from dlio.workload.evaluation import evaluated_epochs, evaluating, for_evaluation, of_evaluation
from dlio.workload.keys import completed
from dlio.workload.keys.checkpoint import runs_alone
from dlio.workload.keys.real_model import is_real
from dlio.workload.loader_settings import resized_bytes
from dlio.workload.times import Duration
from dlio.workload.unused_keys import idle_without_training

Document = dict[str, Any]


class Hosts(NamedTuple):
    """The hosts that a run is meant for, which are all alike."""

    number: int
    memory_bytes: int  # of each


class _Survey(NamedTuple):
    workload: Workload  # completed
    dataset: Document
    sizes: Ints  # the samples that each rank takes in an epoch
    shape: SizingInputs
    read_share: float  # of the files' bytes
    warnings: list[str]

    @property
    def steps(self) -> int:
        return steps_for(self.workload.loader_settings, int(self.sizes.max()))


def _of_the_folder(workload: Workload, size: int) -> list[str]:
    folder = workload.dataset.data_folder
    backend = data_backend(workload)
    if not workload.workflow.generate_data:
        return [] if backend.may_exist(folder) else [f"{folder} does not exist, and workflow.generate_data is false."]
    free = backend.free_bytes(folder)
    if free is None or size <= free or backend.may_exist(os.path.join(folder, MANIFEST[workload.dataset.split])):
        return []
    return [f"The dataset does not fit: {folder} has {format_bytes(free)} free."]


def _survey(workload: Workload, ranks: int) -> _Survey:
    """Find out what the dataset is: from the keys if they say it, and else from its files."""
    reads = workload.reader.data_loader != "synthetic"
    if reads and is_described(workload):
        writer = writer_for(Recipe.of(workload.dataset, workload.train.seed))
        recipe = writer.recipe
        size = expected_bytes(writer)
        files = recipe.num_files_train
        samples = recipe.samples
        source = "keys"
        read_share = writer.read_share(workload.dataset)
        workload, warnings = resolve_recipe(workload, recipe, ranks, files)
        sizes = delivered(
            workload.loader_settings, dealt(workload.loader_settings, files, recipe.num_samples_per_file, ranks)
        )
        warnings += rereading(workload, ranks, stream_compressed=writer.stream_compressed, together=writer.together)
        copied = recipe.enable_chunking or recipe.format == "csv" or workload.dataset.decode_images
        stored = recipe.record_length_bytes
        decoded = copied * recipe.record_length_bytes
        warnings += _of_the_folder(workload, size)
        even = not recipe.record_length_bytes_stdev
        together = 1 if writer.stream_compressed else writer.together
        group = writer.together if writer.stream_compressed else 1
        shape = SizingInputs(stored, decoded, recipe.num_samples_per_file, -(-samples // ranks), together, even, group)
    else:
        dataset = discover(workload, Cluster(), ranks=ranks)
        workload = dataset.workload
        warnings = dataset.warnings
        index = dataset.index
        files = len(index.paths)
        samples = index.samples
        size = int(index.file_bytes.sum())
        source = "keys" if dataset.index_seconds is None else "files"
        sizes = Sampler(
            index, workload.loader_settings, ShuffleSeeds.of(workload.loader_settings, 0, 0), 0, ranks
        ).sizes
        shape = SizingInputs.of(index, ranks)
        read_share = index.read_share
    if workload.workflow.train and not sizes.max():
        warnings.append("A run would be refused: reader.drop_last leaves a rank less than one step's samples.")
    sample_bytes = samples * (workload.dataset.record_length_bytes or 0)
    found = {"found_from": source, "files": files, "samples": samples, "sample_bytes": sample_bytes, "bytes": size}
    return _Survey(workload, found, sizes, shape, read_share, warnings)


def _memory(survey: _Survey, ranks: int, hosts: Hosts, warnings: list[str]) -> Document:
    workload = survey.workload
    shape = survey.shape
    most = int(survey.sizes.max())
    reader = workload.reader
    train = workload.train
    reads = workload.reader.data_loader != "synthetic"
    groups = collective_groups(workload.loader_settings, [str(rank * hosts.number // ranks) for rank in range(ranks)])
    in_rounds = 0 < len(groups) < ranks
    share = hosts.memory_bytes // -(-ranks // hosts.number)
    sizing = size_pipeline(
        data_backend(workload),
        for_all_accelerators(workload.loader_settings),
        shape,
        share,
        in_rounds=in_rounds,
        refuses=False,
    )
    if workload.workflow.train and (excess := beyond_memory(workload.loader_settings, shape, share)):
        warnings.append(f"A run would be refused: {excess}")
    resized = resized_bytes(workload.loader_settings)
    held = shape.stored_bytes + shape.decoded_bytes + resized + SAMPLE_OVERHEAD_BYTES
    kept = (resized or shape.decoded_bytes or shape.stored_bytes) + SAMPLE_OVERHEAD_BYTES
    batches = sizing.queue_batches if train.overlap else sizing.window_batches
    batch_bytes = min(reader.batch_size, most) * held
    queue = min(max(sizing.queue_bytes, batch_bytes), (batches or most) * batch_bytes, most * held)
    round_bytes = min(sizing.window_batches * reader.batch_size, most) * shape.stored_bytes
    shuffled = (
        min(reader.shuffle_size, most) if reads and reader.access == "stream" and reader.sample_shuffle != "off" else 0
    )
    memory = {
        "batch_bytes": round(min(reader.batch_size * train.accelerators_per_rank, most) * (kept if resized else held)),
        "queue_bytes": round(reads * queue),
        "shuffle_bytes": round(min(PINNED_PER_BYTE * shuffled, most) * kept),
        "collective_bytes": round(in_rounds and ROUNDS_AT_ONCE * max(map(len, groups)) * round_bytes),
        "kept_bytes": round(most * kept) if reader.read_type == "memory" else 0,
    }
    return memory | {"bytes_per_rank": sum(memory.values())}


def _phase(survey: _Survey, epochs: int) -> tuple[Document, Document]:
    """Return the figures of the steps, and those of the reading."""
    reader = survey.workload.reader
    steps = survey.steps
    timing = Duration.of(survey.workload, "train.computation_time")
    step_seconds = None if is_real(survey.workload) else timing.drawn_mean()
    samples = survey.dataset["samples"]
    each_epoch = int(survey.sizes.sum())
    read = (
        (reader.data_loader != "synthetic") * round(survey.dataset["bytes"] * survey.read_share) * each_epoch // samples
    )
    return {
        "epochs": epochs,
        "steps_per_epoch": steps,
        "steps": epochs * steps,
        "samples": epochs * each_epoch,
        "samples_dropped": epochs * (samples - each_epoch),
        "compute_seconds": None if step_seconds is None else epochs * steps * step_seconds,
    }, {
        "bytes_read": (min(epochs, 1) if reader.read_type == "memory" else epochs) * read,
        "bytes_per_second_needed": read / steps / step_seconds if read and step_seconds else None,
    }


def _evaluation(workload: Workload, ranks: int, warnings: list[str]) -> Document | None:
    epochs = len(evaluated_epochs(workload))
    if not epochs and not (workload.workflow.generate_data and workload.dataset.num_files_eval):
        return None
    with evaluating():
        survey = _survey(for_evaluation(workload), ranks if epochs else 1)
    warnings += of_evaluation(survey.warnings, warnings)
    steps, io = _phase(survey, epochs)
    return steps | {"dataset": survey.dataset, "io": io}


def _of_the_means(workload: Workload) -> list[str]:
    warnings = []
    if workload.reader.use_framework_loader:
        check_keys(data_backend(workload), workload.loader_settings)
        warnings += key_warnings(workload.loader_settings)
        warnings.append("The bytes read and the memory are those of dlio's own pool. A framework's loader takes more.")
    try:
        data_backend(workload).check_reading(ReadOptions.of(workload.loader_settings))
    except UsageError as refusal:  # the run may be meant for another host
        warnings.append(f"A run here would be refused: {refusal}")
    return warnings


def _rule(survey: _Survey, ranks: int, hosts: Hosts) -> Document:
    dataset = survey.dataset
    return size_rule(survey.workload, ranks, hosts.number * hosts.memory_bytes, dataset["samples"], dataset["files"])


def files_by_the_rule(workload: Workload, ranks: int, hosts: Hosts) -> int:
    """Return the fewest files that meet MLPerf Storage's size rule, and give every rank as many where it gets files."""
    if not workload.workflow.train and not workload.workflow.generate_data:
        raise UsageError(
            "the size rule is for a dataset, and this workload has none. Leave out --hosts and --host-memory."
        )
    survey = _survey(workload, 1)
    files: int = _rule(survey, ranks, hosts)["least_files"]
    enough = resolve_reader(
        completed(
            survey.workload,
            {"dataset.num_files_train": max(files, ranks), "reader.file_access": workload.reader.file_access},
        ),
        ranks,
    )
    return -(-files // ranks) * ranks if deals_files(enough.loader_settings, ranks) else files


def plan(workload: Workload, ranks: int | None, hosts: Hosts) -> Document:
    """Return the bytes, steps and memory of a run. With no `ranks`, it has one a host, or what its model needs."""
    check_counts(workload)
    ranks = ranks or ranks_needed(workload, hosts.number)
    workload = resolve_step(workload)
    document: Document = {"schema": 1, "ranks": ranks, "hosts": hosts.number}
    document["accelerators"] = ranks * workload.train.accelerators_per_rank
    document |= dict.fromkeys(("dataset", "train", "io", "evaluation", "memory", "size_rule"))
    workflow = workload.workflow
    steps = 0
    warnings = [] if workflow.train else idle_without_training(workload, store_rules(workload))
    if workflow.train or workflow.generate_data or not runs_alone(workload):
        survey = _survey(workload, ranks)
        steps = workflow.train * survey.steps
        warnings = survey.warnings + warnings + _of_the_means(survey.workload)
        document["dataset"] = survey.dataset
        document["memory"] = _memory(survey, ranks, hosts, warnings)
        document["train"], document["io"] = _phase(survey, workflow.train * workload.train.epochs)
        document["evaluation"] = _evaluation(workload, ranks, warnings)
        if workload.metric.size_rule:
            document["size_rule"] = _rule(survey, ranks, hosts)
            warnings += too_small(document["size_rule"], survey.dataset["samples"])
        workload = survey.workload
    document["checkpoint"], notes = plan_checkpoints(workload, ranks, steps)
    return document | {"workload": workload.model_dump(mode="json"), "warnings": warnings + notes}
