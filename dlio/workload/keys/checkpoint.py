"""The `checkpoint` keys, and the `model` keys, which size a checkpoint."""

from typing import TYPE_CHECKING

from dlio.workload.keys import Idle, Section, declare
from dlio.workload.keys.storage import Place
from dlio.workload.values import Count, Limit

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

OTHER_NAMES = {"model": "model.name"}


class Checkpoint(Section):
    checkpoint_folder: Place = declare("checkpoints", "Where checkpoints go.")
    steps_between_checkpoints: Limit = declare(None, "Write one every so many steps of an epoch. Unset: after epochs.")
    checkpoint_after_epoch: Count = declare(1, "The first epoch, counted from 1, that writes checkpoints.")
    epochs_between_checkpoints: Count = declare(1, "From then on, write one every so many epochs.")
    fsync: bool = declare(False, "Wait until each checkpoint file is on the storage.")


class Model(Section):
    name: str | None = declare(None, "A label, kept in the result.")
    type: str | None = declare(None, "A label, kept in the result.")


def runs_alone(workload: "Workload") -> bool:
    """Return whether the run writes or reads checkpoints with no training."""
    return False


def idle(workload: "Workload") -> list[Idle]:
    keys = workload.checkpoint
    everything = tuple(f"checkpoint.{name}" for name in Checkpoint.model_fields)
    by_steps = keys.steps_between_checkpoints is not None
    return [
        (not workload.workflow.checkpoint, everything, "workflow.checkpoint is false"),
        (by_steps, ("checkpoint.epochs_between_checkpoints",), "checkpoint.steps_between_checkpoints is set"),
    ]
