"""The `reader` keys."""

from typing import Annotated, Literal

from dlio.workload.section import Section, declare
from dlio.workload.values import (
    Count,
    Distribution,
    ElementType,
    Ratio,
    Seconds,
    Shuffle,
    Size,
    SizeOrZero,
    Threads,
    Whole,
    Word,
)

LOADER_ACCESS = {"tensorflow": "stream", "pytorch": "indexed", "dali": "indexed", "native_dali": "stream"}
OPEN_PATTERN_KEYS = ("reader.opens_per_file", "reader.keep_open", "reader.header_reads", "reader.leading_reads")
MOST_SMALL_READS = 64


class ReaderKeys(Section):
    batch_size: Count = declare(1, "Samples a step, for each accelerator.")
    batch_size_eval: Count = declare(1, "The same, in an evaluation.")
    access: Annotated[Literal["stream", "indexed"], Word] | None = declare(
        None,
        "`stream` reads files front to back; `indexed` reads each sample on its own. "
        "Unset: from `data_loader`; else [as the format's usual loader reads](datasets.md#formats).",
    )
    data_loader: Annotated[Literal["tensorflow", "pytorch", "dali", "native_dali", "synthetic"], Word] | None = declare(
        None,
        "Whose access pattern to emulate: `stream` for `tensorflow` and `native_dali`, "
        "`indexed` for `pytorch` and `dali`. `synthetic` reads nothing.",
    )
    use_framework_loader: bool = declare(
        False, "Read with the real `tf.data` (for `stream`) or PyTorch `DataLoader` (for `indexed`)."
    )
    file_access: Annotated[Literal["multi", "shared", "collective"], Word] | None = declare(
        None,
        "`multi` deals whole files to ranks, `shared` deals samples. "
        "Unset: `shared` for `indexed` or with fewer files than ranks, else `multi`. "
        "`collective` deals as unset does, and one rank reads for each group.",
    )
    collective_groups: Count | None = declare(None, "Groups of ranks for `collective`. Unset: one for each host.")
    collective_gap_bytes: SizeOrZero | None = declare(
        None, "The widest gap that a collective read crosses. Unset: what takes as long to read as a request takes."
    )
    read_threads: Threads = declare(1, "Requests in flight at once, for each accelerator.")
    computation_threads: Threads | None = declare(
        None, "Threads that decode and preprocess. Unset: the thread that read a sample does it."
    )
    interleave_files: Threads | None = declare(None, "Files that `stream` reads at once. Unset: `read_threads`.")
    transfer_size: Size | None = declare(None, "No request is larger.")
    opens_per_file: Ratio = declare(
        1.0, "How often a rank [opens each file](reading.md#opens-and-small-reads) in an epoch. It may have a fraction."
    )
    keep_open: bool = declare(False, "Keep files open from epoch to epoch. `opens_per_file` is then for the whole run.")
    header_reads: tuple[Size, ...] = declare(
        (), "The sizes of further reads after each open, as of a file's metadata.", max_length=MOST_SMALL_READS
    )
    leading_reads: tuple[SizeOrZero, ...] = declare(
        (),
        "The sizes of the first requests for a file that is read whole. 0 is a read at its end, which finds nothing.",
        max_length=MOST_SMALL_READS,
    )
    odirect: bool = declare(False, "Read with O_DIRECT, past the page cache.")
    dont_use_mmap: bool = declare(False, "Read `mmap_indexed_binary` with the engine, as any other format.")
    prefetch_size: Whole = declare(2, "The queue has room for at least this many batches.")
    queue_bytes: Size | None = declare(
        None, "Bound on queued and in-flight data, in place of `prefetch_size`. One batch is always admitted."
    )
    file_shuffle: Shuffle = declare("off", "Shuffle the order of files: by `train.seed`, or anew for each run.")
    sample_shuffle: Shuffle = declare("off", "Shuffle samples: all of them for `indexed`, in a buffer for `stream`.")
    shuffle_size: Count = declare(1024, "Samples in the shuffle buffer of `stream`.")
    shuffle_bytes: Size | None = declare(None, "The size of that buffer in bytes, in place of `shuffle_size`.")
    drop_last: bool = declare(False, "Stop all ranks at the shortest rank's last full batch.")
    read_type: Annotated[Literal["on_demand", "memory"], Word] = declare(
        "on_demand", "`memory`: each rank keeps what it read in the first epoch, and later epochs read nothing."
    )
    preprocess_time: Seconds = declare(0.0, "Seconds that a thread sleeps for each sample.")
    preprocess_time_stdev: Seconds = declare(0.0, "Standard deviation of that.")
    preprocess_time_distribution: Distribution = declare("normal", "How it varies.")
    transformed_record_dims: tuple[Count, ...] = declare(
        (), "Cut or repeat each sample to this shape once it is read.", max_length=31
    )
    transformed_record_element_type: ElementType = declare("uint8", "The NumPy type that its bytes are then seen as.")
    pin_memory: bool = declare(True, "Copy a real step's batches to a GPU from pinned memory.")
    multiprocessing_context: Annotated[Literal["fork", "spawn", "forkserver"], Word] = declare(
        "fork", "DLIO's, with no effect."
    )
    cache: Annotated[Literal["evict", "keep"], Word] = declare(
        "evict", "Whether to drop the dataset from the page cache before each epoch."
    )
    verify: Annotated[Literal["checksum", "content", "none"], Word] = declare(
        "checksum",
        "`checksum` checks those that the format stores, such as TFRecord's and NPZ's. "
        "`content` also compares each byte of a generated dataset's samples with the seed.",
    )
    on_error: Annotated[Literal["stop", "skip"], Word] = declare(
        "stop", "`skip` [passes over damaged samples](datasets.md#damage), and counts them."
    )

    @property
    def asked_access(self) -> str | None:
        """The access that the keys ask for, or None if it is left to the format."""
        return self.access or LOADER_ACCESS.get(self.data_loader or "")

    @property
    def is_scattered(self) -> bool:
        """Whether samples are read in a shuffled order. An access that is still unset counts as `indexed`."""
        return self.asked_access != "stream" and self.sample_shuffle != "off"
