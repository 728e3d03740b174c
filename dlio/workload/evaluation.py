"""Evaluation is training with settings of its own, which follow from the workload."""

from collections.abc import Iterator
from contextlib import contextmanager

from dlio.errors import UsageError
from dlio.workload.keys import completed, value_of
from dlio.workload.schema import Workload

_EVALUATIONS_KEYS = {
    "dataset.num_files_train": "dataset.num_files_eval",
    "dataset.num_subfolders_train": "dataset.num_subfolders_eval",
    "reader.batch_size": "reader.batch_size_eval",
    **{f"train.computation_time{part}": f"evaluation.eval_time{part}" for part in ("", "_stdev", "_distribution")},
}


def evaluated_epochs(workload: Workload) -> range:
    """Return the epochs, counted from 0, that an evaluation follows."""
    workflow = workload.workflow
    keys = workload.evaluation
    files = workload.dataset.num_files_eval
    if not workflow.train or not workflow.evaluation or files == 0 or (files is None and workflow.generate_data):
        return range(0)
    return range(keys.eval_after_epoch - 1, workload.train.most_epochs, keys.epochs_between_evals)


def for_evaluation(workload: Workload) -> Workload:
    """Return the workload whose training is this one's evaluation."""
    values = {key: value_of(workload, own) for key, own in _EVALUATIONS_KEYS.items()}
    epochs = len(evaluated_epochs(workload)) or 1
    values |= {"train.total_training_steps": None, "train.computation_time_shape": (), "train.epochs": epochs}
    return completed(workload, values | {"dataset.role": "valid"})


def datasets_of(workload: Workload) -> list[Workload]:
    """Return a workload for each dataset that generating makes."""
    return [workload, for_evaluation(workload)] if workload.dataset.num_files_eval else [workload]


def of_evaluation(warnings: list[str], known: list[str]) -> list[str]:
    """Return the warnings about `for_evaluation`'s workload that are not `known` from the training."""
    news = (text for text in warnings if text not in known and " no effect" not in text)
    return [f"In the evaluation: {text}" for text in news]


@contextmanager
def evaluating() -> Iterator[None]:
    """Say that a refusal is of the evaluation."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"in the evaluation, {error}") from None
