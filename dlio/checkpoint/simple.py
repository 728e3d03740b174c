"""The checkpoint of DLIO's 2020 release: four files a rank."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from dlio._native import seeded
from dlio._native.content import Content
from dlio.cluster import Cluster
from dlio.errors import DlioError, failed
from dlio.metrics.progress import Progress
from dlio.metrics.tally import RankTally
from dlio.storage.folders import check_space, check_writable, make_folder
from dlio.storage.sink import Sink
from dlio.workload import Workload

FILE_BYTES = {"model": 4 << 20, "file1": 64 << 10, "file2": 4 << 10, "meta": 1 << 10}
RANK_BYTES = sum(FILE_BYTES.values())

# Each file begins with this, which is how a later run knows that it may replace it.
_SIGNATURE = b"dlio checkpoint 1\n"


def due_steps(workload: Workload, epoch: int, steps: int) -> range:
    """Return the steps, counted from 1, of an epoch, counted from 0, after which a checkpoint is written."""
    keys = workload.checkpoint
    since_first = epoch + 1 - keys.checkpoint_after_epoch
    if not workload.workflow.checkpoint or since_first < 0 or not steps:
        return range(0)
    if keys.steps_between_checkpoints:
        return range(keys.steps_between_checkpoints, steps + 1, keys.steps_between_checkpoints)
    return range(0) if since_first % keys.epochs_between_checkpoints else range(steps, steps + 1)


def count_due(workload: Workload, steps: int) -> int:
    """Return how many checkpoints a run of `steps` an epoch writes."""
    keys = workload.checkpoint
    stride = 1 if keys.steps_between_checkpoints else keys.epochs_between_checkpoints
    epochs = range(keys.checkpoint_after_epoch - 1, workload.train.epochs, stride)
    return len(epochs) * len(due_steps(workload, epochs.start, steps))


def check_place(workload: Workload, cluster: Cluster) -> None:
    """Refuse, before any work, checkpoints that cannot be written. Every rank calls this."""
    where = f"on rank {cluster.rank} ({cluster.hosts[cluster.rank]}), " if cluster.rank else ""
    check_writable(workload.checkpoint.checkpoint_folder, f"{where}checkpoint.checkpoint_folder")


def check_room(workload: Workload, cluster: Cluster, steps: int) -> list[str]:
    """Refuse the checkpoints of epochs of so many steps, or 0 with no training, unless they fit. Return warnings."""
    writes = count_due(workload, steps) * cluster.size
    check_space(workload.checkpoint.checkpoint_folder, "checkpointing", writes * RANK_BYTES, writes * len(FILE_BYTES))
    return [] if writes else [f"No checkpoint is due in {workload.train.epochs} epochs of {steps} steps."]


def plan_checkpoints(workload: Workload, ranks: int, steps: int) -> tuple[dict[str, Any], list[str]]:
    """Return a plan's section for epochs of so many steps, or 0 with no training; and warnings."""
    count = count_due(workload, steps)
    each = RANK_BYTES * ranks if workload.workflow.checkpoint else None
    return {"count": count, "bytes_per_checkpoint": each, "bytes_written": count * RANK_BYTES * ranks}, []


class Checkpointer:
    """Every rank makes one, and makes the same calls."""

    def __init__(self, workload: Workload, cluster: Cluster, tally: RankTally, progress: Progress) -> None:
        self._workload, self._rank, self._watchdog = workload, cluster.rank, cluster.watchdog
        self._tally = tally.checkpointing

    def finish(self) -> None:
        """Do what follows the training, if there was any."""

    def close(self) -> None:
        """Let go of everything, after a failure too."""

    def write(self, epoch: int, step: int) -> None:
        """Write this rank's files. Only the writing is timed."""
        keys = self._workload.checkpoint
        folder = Path(keys.checkpoint_folder, f"global_epoch{epoch + 1}_step{step}")
        content = Content(seeded.derive(self._workload.train.seed, "checkpoint", epoch, step, self._rank))
        for number, (name, size) in enumerate(FILE_BYTES.items()):
            data, path = np.empty(size, np.uint8), folder / f"{name}_{self._rank}.bin"
            content.fill(data, number, 0, size)
            data[: len(_SIGNATURE)] = list(_SIGNATURE)
            with self._watchdog.doing(f"writing {path}"):
                make_folder(folder)
                _remove_earlier(path)
                start = time.perf_counter()
                with Sink(str(path)) as sink:
                    sink.write(data)
                    if keys.fsync:
                        sink.fsync()
            self._tally.write_seconds += time.perf_counter() - start
            self._tally.bytes_written += size
        self._tally.count += 1


def _remove_earlier(path: Path) -> None:
    try:
        with path.open("rb") as earlier:
            if earlier.read(len(_SIGNATURE)) not in (_SIGNATURE, b""):
                raise DlioError(
                    f"{path} is in the way: dlio did not write it. Choose another checkpoint.checkpoint_folder."
                )
        os.unlink(path)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise failed("replace", path, error) from None
