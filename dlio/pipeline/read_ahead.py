"""Counts the samples that have been read ahead of the steps and lie outside dlio's own queue."""

from dlio.formats.base import Index
from dlio.pipeline.sizing import files_in_turn
from dlio.workload.loader_settings import LoaderSettings


def samples_in_open_groups(index: Index, settings: LoaderSettings) -> int:
    """Return the most samples that wait in row groups, chunks or scattered arrays, which are read whole.

    `settings` is for all of a rank's accelerators.
    """
    scattered = any(layout.scattered for layout in index.layouts.kinds)
    return files_in_turn(settings) * ((int(index.counts.max()) if scattered else index.samples_per_chunk) - 1)


def samples_read_ahead(index: Index, settings: LoaderSettings) -> int:
    """Return the samples in a full shuffle buffer, and those in the open groups, which are half used on average."""
    reader = settings.reader
    if reader.sample_shuffle == "off":
        return samples_in_open_groups(index, settings) // 2
    if reader.access == "stream":
        return samples_in_open_groups(index, settings) // 2 + reader.shuffle_size
    return 0  # Shuffled `indexed` access reads a group again for each of its samples.


def loader_queue_steps(settings: LoaderSettings) -> int:
    """Return the steps for which a framework's loader may have batches ready."""
    return max(settings.reader.prefetch_size, 2) * settings.reader.read_threads
