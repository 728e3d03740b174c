"""The keys for what interrupts the training: evaluations and checkpoints."""

import numpy as np

from dlio._native.columns import Ints
from dlio.study.job_imitation.dataset_keys import Counts
from dlio.study.job_imitation.models import Values, inferred, measured, unknown
from dlio.study.job_imitation.observation import Evaluation, Observation
from dlio.study.job_imitation.shape import Shape
from dlio.study.job_imitation.step_keys import samples_a_job_sample, time_keys
from dlio.units import format_bytes, plural

_NEARLY_WHOLE = 0.1
_TELLING_DIFFERENCE = 0.2  # between what the job did and what the keys can say


def _by_epochs(job: Observation, epochs: int, count: int, first_ns: int, last_ns: int) -> range:
    """Return the epochs, counted from 1, after which something happened that was first and last seen then."""
    first = min(max(round(job.progress(first_ns) * epochs), 1), max(epochs - count + 1, 1))
    if count == 1:
        return range(first, first + 1, max(epochs - first + 1, 1))
    between = round((job.progress(last_ns) * epochs - first) / (count - 1))
    return range(first, epochs + 1, max(min(between, (epochs - first) // (count - 1)), 1))


def _visits(job: Observation, evaluation: Evaluation) -> float:
    """Return how often the mean file of the evaluations was read. A visit reads some bytes twice, as in training."""
    visits = evaluation.passes * job.order.passes * int(job.extents.sum()) / job.amounts.bytes_read
    return max(1, round(visits) if abs(visits - round(visits)) <= _NEARLY_WHOLE * visits else visits)


def evaluation_keys(job: Observation, shape: Shape, counts: Counts, batch: int, warnings: list[str]) -> Values:
    evaluation = job.evaluation
    if not evaluation:
        return {"workflow.evaluation": inferred(False, "no files were read apart from the training's")}
    steps = job.loop.evaluation if job.loop else None
    count = steps.whole_passes if steps else max(1, round(evaluation.passes))
    due = _by_epochs(job, shape.epoch_count, count, evaluation.first_ns, evaluation.last_ns)
    # Generated files are all alike, so their count gives the evaluations their bytes.
    if shape.kind == "mapped":
        exact = evaluation.amounts.files * counts.scale
    elif shape.kind == "whole":
        exact = evaluation.amounts.files * _visits(job, evaluation) / len(due) * counts.scale
    else:
        file_bytes = job.amounts.bytes_read / shape.passes * counts.scale / counts.files
        exact = evaluation.amounts.bytes_read * counts.scale / len(due) / file_bytes
    files = max(1, round(exact))
    if abs(files / exact - 1) > _TELLING_DIFFERENCE:
        warnings.append(
            f"Generated files are of one size, so evaluations read {files / exact:.2g} times the job's bytes."
        )
    is_same = files == evaluation.amounts.files
    values = {
        "workflow.evaluation": inferred(
            True, f"some files are read apart from the training's, {plural(count, 'time')}"
        ),
        "dataset.num_files_eval": (measured if is_same else inferred)(
            files, "those files" if is_same else f"for the bytes of the job's {evaluation.amounts.files:,}"
        ),
        "evaluation.eval_after_epoch": inferred(due.start, "when they were first read"),
        "evaluation.epochs_between_evals": inferred(due.step, "how often they were read"),
    }
    if not steps or not steps.batch_size:
        values["reader.batch_size_eval"] = unknown(batch, "it lacks the evaluation's batches; as in training")
    else:
        size = max(1, round(steps.batch_size * (samples_a_job_sample(job, shape) or 1)))
        values["reader.batch_size_eval"] = measured(size, "the samples of a step of the evaluation")
    if not steps:
        return values | {"evaluation.eval_time": unknown(0.0, "it lacks the evaluation's steps")}
    return values | time_keys("evaluation.eval_time", steps.duration_ns / 1e9, 1)


def _checkpoint_schedule(job: Observation, start_ns: Ints, epochs: int, steps_an_epoch: int) -> tuple[Values, int]:
    """Return the keys, and how many checkpoints they give."""
    count = len(start_ns)
    if count > 1.5 * epochs:
        each = round(count / epochs)
        share = job.progress(start_ns[-1]) - job.progress(start_ns[0])
        between = round(share * epochs * steps_an_epoch / (count - 1))
        if not between or steps_an_epoch // between != each:
            between = max(1, steps_an_epoch // each)
        value = inferred(between, f"{each:,} in an epoch")
        return {"checkpoint.steps_between_checkpoints": value}, epochs * (steps_an_epoch // between)
    due = _by_epochs(job, epochs, count, start_ns[0], start_ns[-1])
    values = {
        "checkpoint.checkpoint_after_epoch": inferred(due.start, "when the first was written"),
        "checkpoint.epochs_between_checkpoints": inferred(due.step, "how often they were written"),
    }
    return values, len(due)


def checkpoint_keys(job: Observation, shape: Shape, steps_an_epoch: int, warnings: list[str]) -> Values:
    """`steps_an_epoch` is the imitation's."""
    found = job.checkpoints
    if not found:
        return {"workflow.checkpoint": inferred(False, "nothing like a checkpoint was written")}
    count = len(found.bytes)
    whole = found.bytes[:-1] if job.is_cut and count > 1 else found.bytes
    writers = job.ranks if found.writers > 1 else 1
    values = {
        "workflow.checkpoint": inferred(
            True, f"{plural(count, 'checkpoint')}, {format_bytes(found.bytes.sum())} in all"
        ),
        "model.model_size_bytes": measured(max(1, round(whole.mean() / writers)), "what a rank writes for one"),
        "checkpoint.fsync": measured(found.are_synced, "whether the files were synced"),
    }
    if writers > 1:
        values["model.parallelism.zero_stage"] = inferred(3, f"{found.writers:,} ranks write each checkpoint")
    if found.transfer_bytes:
        values["checkpoint.transfer_size"] = measured(found.transfer_bytes, "the size of the usual write")
    if job.loop:
        steps = job.loop.training
        during = np.searchsorted(steps.end_ns, found.end_ns) - np.searchsorted(steps.start_ns, found.start_ns)
        values["checkpoint.asynchronous"] = measured(bool(during.max() > 0), "whether steps went on meanwhile")
    else:
        values["checkpoint.asynchronous"] = unknown(False, "it has no steps")
    schedule, written = _checkpoint_schedule(job, found.start_ns, shape.epoch_count, steps_an_epoch)
    if abs(written / count - 1) > _TELLING_DIFFERENCE:
        warnings.append(
            f"The imitation writes {plural(written, 'checkpoint')} where the job wrote {count:,}, "
            "since its epochs and their steps allow no nearer schedule."
        )
    return values | schedule
