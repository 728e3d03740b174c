"""Estimates the memory that one rank of a run would hold."""

from typing import NamedTuple

from dlio.phases.locations import data_backend
from dlio.pipeline.pipeline import collective_groups
from dlio.pipeline.shuffle import PINNED_PER_BYTE
from dlio.pipeline.sizing import (
    ROUNDS_AT_ONCE,
    SAMPLE_OVERHEAD_BYTES,
    beyond_memory,
    for_all_accelerators,
    size_pipeline,
)
from dlio.planner.dataset_estimate import DatasetEstimate
from dlio.planner.models import PlannedMemory
from dlio.workload.loader_settings import resized_bytes


class Hosts(NamedTuple):
    """The hosts that a run is meant for, which are all alike."""

    number: int
    memory_bytes: int  # of each

    def memory_of_a_rank(self, ranks: int) -> int:
        """Return a rank's share on the host with the most ranks."""
        return self.memory_bytes // -(-ranks // self.number)


def memory_warnings(estimate: DatasetEstimate, ranks: int, hosts: Hosts) -> list[str]:
    workload = estimate.workload
    if not workload.workflow.train:
        return []
    excess = beyond_memory(workload.loader_settings, estimate.sizing_inputs, hosts.memory_of_a_rank(ranks))
    return [f"A run would be refused: {excess}"] if excess else []


def plan_memory(estimate: DatasetEstimate, ranks: int, hosts: Hosts) -> PlannedMemory:
    workload = estimate.workload
    settings = workload.loader_settings
    reader = workload.reader
    inputs = estimate.sizing_inputs
    samples = estimate.most_rank_samples
    reads = reader.data_loader != "synthetic"
    groups = collective_groups(settings, [str(rank * hosts.number // ranks) for rank in range(ranks)])
    in_rounds = 0 < len(groups) < ranks
    sizing = size_pipeline(
        data_backend(workload),
        for_all_accelerators(settings),
        inputs,
        hosts.memory_of_a_rank(ranks),
        in_rounds=in_rounds,
        refuses=False,
    )

    # While it is queued, a sample is held in every form that it passes through. Later only the last form is.
    resized = resized_bytes(settings)
    all_forms_bytes = inputs.stored_bytes + inputs.decoded_bytes + resized + SAMPLE_OVERHEAD_BYTES
    last_form_bytes = (resized or inputs.decoded_bytes or inputs.stored_bytes) + SAMPLE_OVERHEAD_BYTES

    step_samples = min(reader.batch_size * workload.train.accelerators_per_rank, samples)
    in_step = round(step_samples * (last_form_bytes if resized else all_forms_bytes))
    queued = 0
    if reads:
        batches = sizing.queue_batches if workload.train.overlap else sizing.window_batches
        one_batch = min(reader.batch_size, samples) * all_forms_bytes
        by_bytes = max(sizing.queue_bytes, one_batch)
        by_batches = (batches or samples) * one_batch
        queued = round(min(by_bytes, by_batches, samples * all_forms_bytes))
    shuffled = 0
    if reads and reader.access == "stream" and reader.sample_shuffle != "off":
        shuffled = round(min(PINNED_PER_BYTE * reader.shuffle_size, samples) * last_form_bytes)
    for_group = 0
    if in_rounds:
        round_bytes = min(sizing.window_batches * reader.batch_size, samples) * inputs.stored_bytes
        for_group = round(ROUNDS_AT_ONCE * max(map(len, groups)) * round_bytes)
    kept = round(samples * last_form_bytes) if reader.read_type == "memory" else 0
    return PlannedMemory(
        batch_bytes=in_step,
        queue_bytes=queued,
        shuffle_bytes=shuffled,
        collective_bytes=for_group,
        kept_bytes=kept,
        bytes_per_rank=in_step + queued + shuffled + for_group + kept,
    )
