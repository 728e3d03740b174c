"""The `replay` keys."""

from typing import Annotated, Literal

from dlio.workload.keys.inference import InferenceKeys
from dlio.workload.keys.storage import Place
from dlio.workload.section import declare
from dlio.workload.validation import After
from dlio.workload.values import Folder, Seconds, Word

_LEAST_SPEED = 0.01


def _not_too_slow(speed: float) -> float:
    if 0 < speed < _LEAST_SPEED:
        raise ValueError(f"should be 0, or at least {_LEAST_SPEED}")
    return speed


class ReplayKeys(InferenceKeys):
    """Which trace is replayed, where, and how fast."""

    trace: Folder | tuple[Folder, ...] | None = declare(None, "A job's trace: a file, a folder of them, or a list.")
    folder: Place = declare("replay", "A folder on the storage. Each run makes its files in a new folder inside it.")
    speed: Annotated[Seconds, After(_not_too_slow)] = declare(
        1.0, "The think time between a thread's calls is divided by this. 0: none."
    )
    cache: Annotated[Literal["evict", "keep"], Word] = declare(
        "evict", "Whether to drop a file from the page cache when the job comes back to it, as in a later epoch."
    )
    odirect: bool = declare(True, "Open with O_DIRECT where the job did. False: never.")
    keep_files: bool = declare(False, "Leave the files as they are when the replay ends.")

    def input_files(self) -> list[str]:
        return [self.trace] if isinstance(self.trace, str) else list(self.trace or ())
