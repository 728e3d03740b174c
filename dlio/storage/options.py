"""What an engine is told: the few keys that decide how its requests are made."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dlio.errors import UsageError
from dlio.workload.loader_settings import LoaderSettings


@dataclass(frozen=True, eq=False, repr=False)
class ReadOptions:
    """How an engine reads."""

    engine: str = "pread"
    threads: int = 0  # Requests in flight. With 0, the callers read on their own threads.
    transfer_size: int | None = None
    added_latency: float = 0
    bandwidth_limit: float = 0
    direct: bool = False
    mapped: bool = False  # Whether to copy from memory maps, where the engine and the store can.
    sequential: bool = False  # Whether the kernel is told that the maps are read in order, as PyTorch tells it.
    threads_sleep: bool = False  # Whether the threads also sleep, to emulate preprocessing.
    mpiio_hints: Mapping[str, str] = field(default_factory=dict)
    section: str = "reader"  # The section whose `odirect` and `transfer_size` a message should name.

    @classmethod
    def of(cls, settings: LoaderSettings) -> "ReadOptions":
        """Return the options for reading a dataset."""
        reader = settings.reader
        storage = settings.storage
        return cls(
            engine=storage.engine,
            threads=reader.read_threads,
            transfer_size=reader.transfer_size,
            added_latency=storage.added_latency or 0,
            bandwidth_limit=storage.bandwidth_limit or 0,
            direct=reader.odirect,
            mapped=settings.dataset.format == "mmap_indexed_binary" and not reader.dont_use_mmap,
            threads_sleep=bool(reader.preprocess_time),
            mpiio_hints=storage.mpiio_hints,
        )


@dataclass(frozen=True, eq=False, repr=False)
class WriteOptions:
    """How an engine writes. Only checkpoints set more than the bandwidth limit."""

    bandwidth_limit: float = 0
    transfer_size: int | None = None
    direct: bool = False
    fsync: bool = False  # Whether each file is flushed before it is closed.
    write_behind: bool = False  # Whether a large file is sent to the storage while it is being written.
    drop_behind: bool = False  # Whether what has arrived there is then dropped from the page cache.


def direct_refusal(section: str, reason: str) -> UsageError:
    """Return the error for the `odirect` key of a section."""
    return UsageError(f"{section}.odirect=true cannot work: {reason}. Set it to false, or use other storage.")
