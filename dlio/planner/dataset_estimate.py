"""Finds out what a dataset is: from the keys if they describe it, and else from its files."""

import os
from dataclasses import dataclass

from dlio._native.columns import Ints
from dlio.cluster import Cluster
from dlio.dataset.manifest import MANIFEST
from dlio.dataset.order import Sampler, ShuffleSeeds, dealt, delivered, steps_for
from dlio.dataset.writing import expected_bytes, writer_for
from dlio.errors import UsageError
from dlio.formats.recipe import Recipe
from dlio.formats.split_names import ALL, TRAIN, VALIDATION, canonical
from dlio.phases.discovery import discover
from dlio.phases.locations import data_backend
from dlio.phases.resolving import is_described, rereading_warnings, resolve_recipe
from dlio.pipeline.sizing import SizingInputs
from dlio.planner.models import PlannedDataset
from dlio.units import format_bytes
from dlio.workload import Workload
from dlio.workload.keys import completed


@dataclass(frozen=True, kw_only=True)
class DatasetEstimate:
    """A dataset, and how the ranks would share it."""

    workload: Workload  # with what was found filled in
    dataset: PlannedDataset
    rank_samples: Ints  # that each rank takes in an epoch
    sizing_inputs: SizingInputs
    read_share: float  # of the files' bytes
    warnings: list[str]

    @property
    def most_rank_samples(self) -> int:
        return int(self.rank_samples.max())

    @property
    def steps_per_epoch(self) -> int:
        return steps_for(self.workload.loader_settings, self.most_rank_samples)


def _folder_warnings(workload: Workload, dataset_bytes: int) -> list[str]:
    folder = workload.dataset.data_folder
    backend = data_backend(workload)
    if not workload.workflow.generate_data:
        return [] if backend.may_exist(folder) else [f"{folder} does not exist, and workflow.generate_data is false."]
    free = backend.free_bytes(folder)
    if free is None or dataset_bytes <= free:
        return []
    if backend.may_exist(os.path.join(folder, MANIFEST[workload.dataset.role])):  # It may be reused.
        return []
    return [f"The dataset does not fit: {folder} has {format_bytes(free)} free."]


def _of_split(asked: Workload) -> Workload:
    """Return the workload that counts the files of the split to train on, in a dataset that is yet to be generated."""
    keys = asked.dataset
    if not keys.split or keys.role == "valid" or not asked.workflow.generate_data:
        return asked
    trained = Recipe.of(keys, asked.train.seed).num_files_train
    evaluated = keys.num_files_eval or 0
    files = {TRAIN: trained, VALIDATION: evaluated, ALL: trained + evaluated}.get(canonical(keys.split))
    if not files:
        raise UsageError(
            f"dataset.split is {keys.split}, but a generated dataset has only train and, "
            "with dataset.num_files_eval, validation."
        )
    return completed(asked, {"dataset.num_files_train": files})


def _from_keys(asked: Workload, ranks: int) -> DatasetEstimate:
    writer = writer_for(Recipe.of(asked.dataset, asked.train.seed))
    recipe = writer.recipe
    files = recipe.num_files_train
    workload, warnings = resolve_recipe(asked, recipe, ranks, files)
    settings = workload.loader_settings
    dataset = PlannedDataset(
        found_from="keys",
        files=files,
        samples=recipe.samples,
        sample_bytes=recipe.samples * (workload.dataset.record_length_bytes or 0),
        bytes=expected_bytes(writer),
    )
    warnings += rereading_warnings(
        workload, ranks, stream_compressed=writer.stream_compressed, samples_per_chunk=writer.samples_per_chunk
    )
    warnings += _folder_warnings(workload, dataset.bytes)
    decoding_copies = recipe.enable_chunking or recipe.format == "csv" or workload.dataset.decode_images
    sizing_inputs = SizingInputs(
        stored_bytes=recipe.record_length_bytes,
        decoded_bytes=recipe.record_length_bytes if decoding_copies else 0,
        samples_per_file=recipe.num_samples_per_file,
        samples=-(-recipe.samples // ranks),
        samples_per_chunk=1 if writer.stream_compressed else writer.samples_per_chunk,
        even=not recipe.record_length_bytes_stdev,
        row_group_samples=writer.samples_per_chunk if writer.stream_compressed else 1,
    )
    return DatasetEstimate(
        workload=workload,
        dataset=dataset,
        rank_samples=delivered(settings, dealt(settings, files, recipe.num_samples_per_file, ranks)),
        sizing_inputs=sizing_inputs,
        read_share=writer.read_share(asked.dataset),
        warnings=warnings,
    )


def _from_discovery(asked: Workload, ranks: int) -> DatasetEstimate:
    found = discover(asked, Cluster(), ranks=ranks)
    index = found.index
    settings = found.workload.loader_settings
    dataset = PlannedDataset(
        found_from="keys" if found.index_seconds is None else "files",
        files=len(index.paths),
        samples=index.samples,
        sample_bytes=index.samples * (found.workload.dataset.record_length_bytes or 0),
        bytes=int(index.file_bytes.sum()),
    )
    return DatasetEstimate(
        workload=found.workload,
        dataset=dataset,
        rank_samples=Sampler(index, settings, ShuffleSeeds.of(settings, 0, 0), 0, ranks).sizes,
        sizing_inputs=SizingInputs.of(index, ranks),
        read_share=index.read_share,
        warnings=found.warnings,
    )


def estimate_dataset(workload: Workload, ranks: int) -> DatasetEstimate:
    if workload.reader.data_loader != "synthetic" and is_described(workload):
        estimate = _from_keys(_of_split(workload), ranks)
    else:
        estimate = _from_discovery(workload, ranks)
    if estimate.workload.workflow.train and not estimate.most_rank_samples:
        estimate.warnings.append("A run would be refused: reader.drop_last leaves a rank less than one step's samples.")
    return estimate
