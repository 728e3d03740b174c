"""Warnings that follow from what a run measured."""

from collections.abc import Iterator, Sequence

from dlio.meters.cache_residency import CacheResidency, resident_share
from dlio.results.outages import describe_outages
from dlio.results.ranks import describe_straggler
from dlio.results.verdict.evidence import MOSTLY_PERCENT, Evidence
from dlio.results.verdict.throttling import slowed_by
from dlio.units import format_bytes, plural
from dlio.workload.keys import changed

MOST_AMPLIFICATION = 1.5
MOST_HIDDEN = 0.25  # of a run, in the waits for first batches that AU leaves out
_NOTICEABLE_BYTES = 1 << 20
_NOTICEABLE_PERCENT = 10


def _of_the_cache(run: Evidence, residencies: Sequence[CacheResidency]) -> Iterator[str]:
    """Yield the warnings about eviction, holes and the share from memory."""
    io = run.io
    resident = 100 * (resident_share(residencies) or 0)
    cached = io.cached_percent or 0
    if run.settings.reader.cache == "evict":
        if refusals := sum(residency.refusals for residency in residencies):
            yield f"Eviction from the page cache failed {plural(refusals, 'time')}: the kernel refused it."
        if resident > _NOTICEABLE_PERCENT:
            cause = "Its file system is memory" if io.cached_from == "file system" else "Another process may hold it"
            yield f"Eviction failed: {resident:.0f}% of the dataset stayed in the page cache. {cause}."
        elif io.network_bytes_read is not None and cached > _NOTICEABLE_PERCENT:
            fuse = any(residency.remote and residency.remote.is_fuse for residency in residencies)
            as_root = " As root, dlio can also evict the small files of a FUSE client." if fuse else ""
            yield (
                f"Despite eviction, {cached:.0f}% of the bytes did not cross the network: the mount's client had them. "
                f"Use a dataset that is several times larger than its cache.{as_root}"
            )
    elif io.cached_percent is None and resident > _NOTICEABLE_PERCENT:
        yield f"{resident:.0f}% of the dataset was in the page cache as the epochs began. Use reader.cache=evict."
    if io.cached_unknown_because:
        yield f"The share of the bytes that came from a cache is unknown: {io.cached_unknown_because}."
    if (io.unwritten_percent or 0) > _NOTICEABLE_PERCENT:
        yield (
            f"The files are sparse: {io.unwritten_percent:.0f}% of their bytes are holes, or were allocated and "
            "never written. Those read as zeros with no help from a device, so the figures are not the storage's. "
            "Write the files in full, as `dlio generate` does."
        )
    if (io.cached_percent or 0) >= MOSTLY_PERCENT and not slowed_by(run):
        yield (
            f"{io.cached_percent:.0f}% of the bytes came from this host's memory, and not from storage, "
            "so the figures do not describe a storage device."
        )


def _of_amplification(run: Evidence) -> Iterator[str]:
    io = run.io
    times = io.read_amplification or 0
    bytes_read = io.bytes_read or 0
    device = io.device_bytes_read or io.network_bytes_read or 0
    if times >= MOST_AMPLIFICATION and bytes_read > _NOTICEABLE_BYTES:
        yield (
            f"Read amplification: {times:.1f} bytes were read for each stored byte of the samples delivered, "
            "so bytes a second overstates the useful rate."
        )
    if device >= MOST_AMPLIFICATION * bytes_read > _NOTICEABLE_BYTES:
        fetched = f"Read amplification: the kernel fetched {format_bytes(device)} to serve {format_bytes(bytes_read)}"
        if run.settings.reader.odirect:
            yield f"{fetched}, although the reads were direct."
        else:
            yield f"{fetched}, in whole pages and by reading ahead. reader.odirect=true reads only what is asked for."


def _of_the_steps(run: Evidence, *, ended_well: bool) -> Iterator[str]:
    train = run.train
    hidden = run.time.first_stall_seconds / run.time.seconds
    steps = train.steps * len(run.ranks)
    metric = run.metric
    excludes = [f"metric.{key}" for key in changed(metric, "exclude_start_steps", "exclude_end_steps")]
    if excludes and train.au_percent is None and ended_well:
        yield f"AU is unknown: {' and '.join(excludes)} leave none of an epoch's steps."
    if run.steps_take_time and train.au_percent and metric.exclude_start_steps and hidden > MOST_HIDDEN:
        buffered = run.settings.reader.access == "stream" and run.settings.reader.sample_shuffle != "off"
        yield (
            f"Waiting for the first batch of each epoch took {run.share('first_stall_seconds')} of the time. "
            f"AU leaves that out, so go by the sustained AU of {train.sustained_au_percent:.1f}%. "
            f"With {'a smaller shuffle buffer or ' if buffered else ''}more steps in an epoch, the two agree."
        )
    if run.has_uneven_shards:
        yield (
            f"The ranks' shares are uneven: {train.empty_steps} of their {steps} steps had no batch, and AU leaves "
            "those out. Use a number of files that the ranks divide, or reader.file_access=shared."
        )
    if train.samples_skipped:
        yield f"Skipped {plural(train.samples_skipped, 'damaged sample')}. The first: {train.first_skipped[0].reason}"
    if run.straggler:
        yield describe_straggler(run.straggler)
    if train.samples_dropped:
        limited = train.epochs[0].steps == run.settings.train.total_training_steps
        cause = "reader.drop_last" if run.settings.reader.drop_last and not limited else "train.total_training_steps"
        count = train.samples_dropped
        yield f"{count:,} {'sample was' if count == 1 else 'samples were'} dropped, because of {cause}."


def measured_warnings(run: Evidence, residencies: Sequence[CacheResidency], *, ended_well: bool) -> Iterator[str]:
    """Yield the warnings of a training that has taken at least one step."""
    yield from _of_the_cache(run, residencies)
    if ended_well:  # A run that is cut short has read ahead of its steps.
        yield from _of_amplification(run)
    if run.mpiio:
        hints = run.mpiio.hints or {}
        for name, value in run.settings.storage.mpiio_hints.items():
            if hints.get(name) != value:
                outcome = f"uses {hints[name]}" if name in hints else "does not report it as in effect"
                yield f"The MPI-IO hint {name} is {value}, but the MPI library {outcome}."
    for steps in (run.train, run.evaluation):
        if steps and steps.outages:
            yield describe_outages(steps.outages)
    yield from _of_the_steps(run, ended_well=ended_well)
