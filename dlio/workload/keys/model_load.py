"""The `model_load` keys."""

from typing import TYPE_CHECKING, Annotated, Literal

from dlio.workload.keys import UnusedKeyRule
from dlio.workload.keys.checkpoint import Transformer
from dlio.workload.keys.inference import InferenceKeys
from dlio.workload.keys.storage import Place, scheme_of
from dlio.workload.section import declare
from dlio.workload.values import Count, Size, SizeOrZero, Threads, Word

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

MAPPING_PATTERNS = ("mmap", "prefetch")
_MODEL_KEYS = (
    "model.num_layers",
    "model.model_datatype",
    *(f"model.transformer.{name}" for name in Transformer.declared),
)
SHAPE_KEYS = (*_MODEL_KEYS, "model_load.shard_bytes")  # They describe the model to generate.


class ModelLoadKeys(InferenceKeys):
    """Which model is loaded, and with which requests."""

    folder: Place = declare(
        "model",
        "A folder of safetensors files, one such file, or an index. An empty or absent folder gets a generated model.",
    )
    pattern: Annotated[Literal["parallel", "mmap", "eager", "prefetch"], Word] = declare(
        "parallel",
        "`parallel`: ranged reads, many at once. `mmap`: copies from memory maps. `eager`: each file whole. "
        "`prefetch`: `mmap`, while threads read the files into the page cache.",
    )
    read_threads: Threads | None = declare(
        None, "Requests in flight on each rank. Unset: 16 for `parallel`, and 8 for `prefetch`."
    )
    transfer_size: Size | None = declare(
        None,
        "No read is larger. Unset: 4 MiB for `parallel`, or 16 MiB in a bucket; 16 MiB for `prefetch`; a whole file "
        "for `eager`.",
        le=1 << 30,
    )
    gap_bytes: SizeOrZero | None = declare(
        None, "`parallel` reads ranges that are no further apart as one. Unset: 0, or 1 MiB in a bucket."
    )
    odirect: bool | None = declare(
        None, "Read with O_DIRECT. Unset: true for `parallel` on a local disk that has it, with no tensor parallelism."
    )
    cache: Annotated[Literal["evict", "keep"], Word] = declare(
        "evict", "Whether to drop the model from the page cache before it is loaded."
    )
    repeats: Count = declare(1, "How many times the model is loaded. The cache is emptied before each.")
    shard_bytes: Size = declare(5_000_000_000, "The most that a generated file holds, unless one tensor is larger.")

    @property
    def in_flight(self) -> int:
        """How many requests for its weights a rank makes at once, when `read_threads` has been filled in."""
        return (self.read_threads or 1) if self.pattern == "parallel" else 1

    def shared_keys(self) -> tuple[str, ...]:
        spread = (f"model.parallelism.{name}" for name in ("tensor", "pipeline", "data"))
        storage = ("engine", "mpiio_hints", "added_latency", "bandwidth_limit", "write_bandwidth_limit")
        return (*_MODEL_KEYS, *spread, "model.device", *(f"storage.{name}" for name in storage))

    def unused_key_rules(self, workload: "Workload") -> list[UnusedKeyRule]:
        pattern = f"model_load.pattern is {self.pattern}"
        return [
            (self.pattern in ("mmap", "eager"), ("model_load.read_threads",), pattern),
            (self.pattern == "mmap", ("model_load.transfer_size",), pattern),
            (self.pattern != "parallel", ("model_load.gap_bytes",), pattern),
            (workload.model.parallelism.tensor == 1, ("model_load.gap_bytes",), "model.parallelism.tensor is 1"),
            (workload.train.duration is not None, ("model_load.repeats",), "train.duration is set"),
            (bool(self.odirect), ("model_load.cache",), "model_load.odirect is true"),
            (scheme_of(self.folder) is not None, ("model_load.cache",), "objects do not pass through the page cache"),
            (workload.storage.engine != "mpiio", ("storage.mpiio_hints",), "storage.engine is not mpiio"),
        ]
