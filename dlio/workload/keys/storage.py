"""The `storage` keys."""

from typing import TYPE_CHECKING, Annotated

from dlio.workload.keys import Idle, Section, declare
from dlio.workload.values import Folder, Hint, HintName, Rate, Seconds, Word, own_or_added

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

ENGINES = ("pread", "aiofiles", "io_uring", "mpiio")
EngineName = Annotated[str, Word, own_or_added("engines", ENGINES)]
Place = Folder  # where a dataset or checkpoints lie
OTHER_NAMES: dict[str, str] = {}
SECRET_KEYS: tuple[str, ...] = ()  # whose values no message may show


class Storage(Section):
    engine: EngineName = declare("pread", "How bytes move: `pread`, `aiofiles`, `io_uring`, `mpiio` or a plug-in's.")
    added_latency: Seconds | None = declare(None, "Seconds added to each read request.")
    bandwidth_limit: Rate | None = declare(None, "Bytes a second that each rank may read.")
    mpiio_hints: dict[HintName, Hint] = declare({}, "Hints for `mpiio`, each set as `storage.mpiio_hints.NAME=VALUE`.")
    stall_timeout: Seconds = declare(
        300.0, "End the run if an open, a read or a write, or a rank, does not answer for so many seconds. 0: never."
    )


def rooted(workload: "Workload") -> "Workload":
    """Return a workload that has just been loaded, with its places spelt out in full."""
    return workload


def idle(workload: "Workload") -> list[Idle]:
    return [(workload.storage.engine != "mpiio", ("storage.mpiio_hints",), "storage.engine is not mpiio")]
