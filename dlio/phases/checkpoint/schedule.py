"""When checkpoints are due, and what they are called."""

import re

from dlio.workload import Workload
from dlio.workload.keys.checkpoint import runs_alone
from dlio.workload.keys.train import NO_END

NAME_PREFIX = "global_epoch"
NAME = re.compile(NAME_PREFIX + r"([1-9][0-9]{0,17})_step([1-9][0-9]{0,17})")


def name_of(epoch: int, step: int) -> str:
    """`epoch` counts from 0, and `step` from 1."""
    return f"{NAME_PREFIX}{epoch + 1}_step{step}"


def moment_of(name: str) -> tuple[int, int]:
    """Return the epoch and the step that `name_of` was given."""
    match = NAME.fullmatch(name)
    assert match
    return int(match[1]) - 1, int(match[2])


def due_steps(workload: Workload, epoch: int, steps: int) -> range:
    """Return the steps, counted from 1, of an epoch, counted from 0, after which a checkpoint is written."""
    keys = workload.checkpoint
    since_first = epoch + 1 - keys.checkpoint_after_epoch
    if not workload.workflow.checkpoint or since_first < 0 or not steps:
        return range(0)
    if keys.steps_between_checkpoints:
        return range(keys.steps_between_checkpoints, steps + 1, keys.steps_between_checkpoints)
    return range(0) if since_first % keys.epochs_between_checkpoints else range(steps, steps + 1)


def all_due(workload: Workload, steps: int) -> tuple[range, range]:
    """Return the epochs that write checkpoints, and the steps at which each does. `steps` is 0 with no training."""
    keys = workload.checkpoint
    if runs_alone(workload):
        writes = keys.num_checkpoints_write
        return range(1), range(1, (NO_END if writes and workload.train.duration else writes) + 1)
    stride = 1 if keys.steps_between_checkpoints else keys.epochs_between_checkpoints
    epochs = range(keys.checkpoint_after_epoch - 1, workload.train.most_epochs, stride)
    return epochs, due_steps(workload, epochs.start, steps)
