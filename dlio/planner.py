"""What a run would do, worked out without writing anything."""

import os
from pathlib import Path
from typing import Any

from dlio.checkpoint import plan_checkpoints
from dlio.cluster import Cluster
from dlio.dataset.discovery import discover
from dlio.dataset.generation import expected_bytes, writer_for
from dlio.dataset.manifest import MANIFEST
from dlio.dataset.order import Keys, Share, dealt, delivered, steps_for
from dlio.dataset.resolving import is_described, rereading, resolve_recipe
from dlio.errors import UsageError
from dlio.formats.recipe import Recipe
from dlio.frameworks.keys import check_keys, key_warnings
from dlio.pipeline.feed import collective_groups
from dlio.pipeline.shuffle import PINNED_PER_BYTE
from dlio.pipeline.sizing import (
    ROUNDS_AT_ONCE,
    SAMPLE_OVERHEAD_BYTES,
    Shape,
    for_all_accelerators,
    memory_share,
    size_pipeline,
)
from dlio.storage.direct import check_direct
from dlio.storage.folders import free_bytes
from dlio.units import format_bytes
from dlio.workload import Workload


def plan(workload: Workload, ranks: int) -> dict[str, Any]:
    """Return the bytes, steps and memory of a run on `ranks` ranks, all taken to share this host."""
    folder, reads = workload.dataset.data_folder, workload.reader.data_loader != "synthetic"
    if reads and is_described(workload):
        writer = writer_for(Recipe.of(workload))
        recipe, size = writer.recipe, expected_bytes(writer)
        files, samples, source = recipe.num_files_train, recipe.samples, "keys"
        workload, warnings = resolve_recipe(workload, recipe, ranks, files)
        sizes = delivered(workload, dealt(workload, files, recipe.num_samples_per_file, ranks))
        warnings += rereading(workload, ranks, solid=writer.solid, together=writer.together)
        copied = recipe.enable_chunking or recipe.format == "csv"
        stored, decoded = recipe.record_length_bytes, copied * recipe.record_length_bytes
        if not workload.workflow.generate_data and not os.path.exists(folder):
            warnings.append(f"{folder} does not exist, and workflow.generate_data is false.")
        elif (
            workload.workflow.generate_data
            and not Path(folder, MANIFEST["train"]).exists()
            and size > free_bytes(folder)
        ):
            warnings.append(f"The dataset does not fit: {folder} has {format_bytes(free_bytes(folder))} free.")
        even = not recipe.record_length_bytes_stdev
        shape = Shape(stored, decoded, recipe.num_samples_per_file, -(-samples // ranks), writer.together, even)
    else:
        dataset = discover(workload, Cluster(), ranks=ranks)
        workload, warnings, index = dataset.workload, dataset.warnings, dataset.index
        files, samples, size = len(index.paths), index.samples, int(index.file_bytes.sum())
        source = "keys" if dataset.index_seconds is None else "files"
        sizes = Share(index, workload, Keys.of(workload, 0, 0), 0, ranks).sizes
        shape = Shape.of(index, ranks)

    if workload.reader.use_framework_loader:
        check_keys(workload)
        warnings += key_warnings(workload)
        warnings.append("The bytes read and the memory are those of dlio's own pool. A framework's loader takes more.")
    try:
        check_direct(workload, folder)
    except UsageError as refusal:  # the run may be meant for another host
        warnings.append(f"A run here would be refused: {refusal}")
    reader, train = workload.reader, workload.train
    epochs = train.epochs if workload.workflow.train else 0
    most, each_epoch = int(sizes.max()), int(sizes.sum())
    groups = collective_groups(workload, ["this host"] * ranks)
    in_rounds, steps = 0 < len(groups) < ranks, steps_for(workload, most)
    sizing = size_pipeline(for_all_accelerators(workload), shape, memory_share(ranks), in_rounds=in_rounds)
    held = shape.stored_bytes + shape.decoded_bytes + SAMPLE_OVERHEAD_BYTES
    kept = (shape.decoded_bytes or shape.stored_bytes) + SAMPLE_OVERHEAD_BYTES
    batches = sizing.queue_batches if train.overlap else sizing.window_batches
    batch_bytes = min(reader.batch_size, most) * held
    queue = min(max(sizing.queue_bytes, batch_bytes), (batches or most) * batch_bytes, most * held)
    round_bytes = min(sizing.window_batches * reader.batch_size, most) * shape.stored_bytes
    shuffled = (
        min(reader.shuffle_size, most) if reads and reader.access == "stream" and reader.sample_shuffle != "off" else 0
    )
    memory = {
        "batch_bytes": round(min(reader.batch_size * train.accelerators_per_rank, most) * held),
        "queue_bytes": round(reads * queue),
        "shuffle_bytes": round(min(PINNED_PER_BYTE * shuffled, most) * kept),
        "collective_bytes": round(in_rounds and ROUNDS_AT_ONCE * max(map(len, groups)) * round_bytes),
        "kept_bytes": round(most * kept) if reader.read_type == "memory" else 0,
    }
    checkpoint, notes = plan_checkpoints(workload, ranks, steps if epochs else 0)
    warnings += notes
    reading_epochs = reads * (min(epochs, 1) if reader.read_type == "memory" else epochs)
    return {
        "schema": 1,
        "workload": workload.model_dump(mode="json"),
        "ranks": ranks,
        "accelerators": ranks * train.accelerators_per_rank,
        "dataset": {
            "found_from": source,
            "files": files,
            "samples": samples,
            "sample_bytes": samples * (workload.dataset.record_length_bytes or 0),
            "bytes": size,
        },
        "train": {
            "epochs": epochs,
            "steps_per_epoch": steps,
            "steps": epochs * steps,
            "samples": epochs * each_epoch,
            "samples_dropped": epochs * (samples - each_epoch),
            "compute_seconds": epochs * steps * train.computation_time,
        },
        "io": {
            "bytes_read": reading_epochs * size * each_epoch // samples,
            "bytes_per_second_needed": (
                size * each_epoch / samples / steps / train.computation_time
                if reads and train.computation_time and steps
                else None
            ),
        },
        "memory": memory | {"bytes_per_rank": sum(memory.values())},
        "checkpoint": checkpoint,
        "warnings": warnings,
    }
