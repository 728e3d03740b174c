"""What an executor is told."""

from dataclasses import dataclass, field

from dlio.cluster import Cluster
from dlio.models.sources import ModelSource
from dlio.workload.keys.real_model import RealModelKeys
from dlio.workload.keys.storage import STALL_SECONDS


@dataclass(frozen=True)
class ExecutorOptions:
    """A network, and how one rank runs it."""

    source: ModelSource
    framework: str
    keys: RealModelKeys
    batch_size: int
    device: str = "cpu"  # this rank's, with a number if it is a GPU
    trains: bool = False
    seed: int = 0  # of the weights
    threads: int | None = None
    pins: bool = True  # whether to stage batches in pinned memory
    cluster: Cluster = field(default_factory=Cluster)
    stall_seconds: float = STALL_SECONDS  # for which a worker may be silent; 0 means no limit
