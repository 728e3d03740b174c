"""Warnings that follow from what a run measured."""

from collections.abc import Iterator, Sequence
from typing import Any

from dlio.meters.cache_residency import CacheResidency
from dlio.results.io import cache_warnings
from dlio.results.outages import describe_outages
from dlio.results.straggler import straggling
from dlio.results.throttling import slowed_by
from dlio.results.time_breakdown import share
from dlio.results.verdict import MOST_AMPLIFICATION
from dlio.units import format_bytes
from dlio.workload import Workload
from dlio.workload.keys import changed
from dlio.workload.keys.real_model import takes_time

_NOTICEABLE_BYTES = 1 << 20
MOST_HIDDEN = 0.25  # of a run, in the waits for first batches that AU leaves out


def _of_the_cache(workload: Workload, result: dict[str, Any], residencies: Sequence[CacheResidency]) -> Iterator[str]:
    io = result["io"]
    yield from cache_warnings(workload, io, residencies)
    if (io["cached_percent"] or 0) >= 50 and not slowed_by(workload, result):
        yield (
            f"{io['cached_percent']:.0f}% of the bytes came from this host's memory, and not from storage, "
            "so the figures do not describe a storage device."
        )


def _of_amplification(io: dict[str, Any]) -> Iterator[str]:
    times = io["read_amplification"] or 0
    device = io["device_bytes_read"] or io["network_bytes_read"] or 0
    if times >= MOST_AMPLIFICATION and io["bytes_read"] > _NOTICEABLE_BYTES:
        yield (
            f"Read amplification: {times:.1f} bytes were read for each stored byte of the samples delivered, "
            "so bytes a second overstates the useful rate."
        )
    if device >= MOST_AMPLIFICATION * (io["bytes_read"] or 0) > _NOTICEABLE_BYTES:
        yield (
            f"Read amplification: the kernel fetched {format_bytes(device)} to serve {format_bytes(io['bytes_read'])}, "
            "in whole pages and by reading ahead. reader.odirect=true reads only what is asked for."
        )


def _of_the_steps(workload: Workload, result: dict[str, Any]) -> Iterator[str]:
    train = result["train"]
    hidden = train["first_stall_seconds"] / train["seconds"]
    steps = train["steps"] * result["ranks"]
    metric = workload.metric
    excludes = changed(workload, "metric.exclude_start_steps", "metric.exclude_end_steps")
    if excludes and train["au_percent"] is None and result["status"] == "ok":
        yield f"AU is unknown: {' and '.join(excludes)} leave none of an epoch's steps."
    if takes_time(workload) and train["au_percent"] and metric.exclude_start_steps and hidden > MOST_HIDDEN:
        buffered = workload.reader.access == "stream" and workload.reader.sample_shuffle != "off"
        yield (
            f"Waiting for the first batch of each epoch took {share(train, 'first_stall_seconds')} of the time. "
            f"AU leaves that out, so go by the sustained AU of {train['sustained_au_percent']:.1f}%. "
            f"With {'a smaller shuffle buffer or ' if buffered else ''}more steps in an epoch, the two agree."
        )
    if train["empty_steps"] > 0.05 * steps:
        yield (
            f"The ranks' shares are uneven: {train['empty_steps']} of their {steps} steps had no batch, and AU leaves "
            "those out. Use a number of files that the ranks divide, or reader.file_access=shared."
        )
    if result["straggler"]:
        yield straggling(result)
    if train["samples_dropped"]:
        limited = train["epochs"][0]["steps"] == workload.train.total_training_steps
        cause = "reader.drop_last" if workload.reader.drop_last and not limited else "train.total_training_steps"
        count = train["samples_dropped"]
        yield f"{count:,} {'sample was' if count == 1 else 'samples were'} dropped, because of {cause}."


def measured_warnings(
    workload: Workload, result: dict[str, Any], residencies: Sequence[CacheResidency]
) -> Iterator[str]:
    if not result["train"]["samples"]:
        return
    yield from _of_the_cache(workload, result, residencies)
    if result["status"] == "ok":  # a run that is cut short has read ahead of its steps
        yield from _of_amplification(result["io"])
    for name, value in workload.storage.mpiio_hints.items() if result["mpiio"] else ():
        hints = result["mpiio"]["hints"] or {}
        if hints.get(name) != value:
            outcome = f"uses {hints[name]}" if name in hints else "does not report it as in effect"
            yield f"The MPI-IO hint {name} is {value}, but the MPI library {outcome}."
    for steps in (result["train"], result["evaluation"]):
        if steps and steps["outages"]:
            yield describe_outages(steps["outages"])
    yield from _of_the_steps(workload, result)
