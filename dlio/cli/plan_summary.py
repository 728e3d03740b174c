"""A plan as the table that `dlio plan` prints."""

from collections.abc import Iterator

from dlio.cli.text import columns, file_noun
from dlio.phases.checkpoint.planning import PlannedCheckpoints
from dlio.planner.models import PlannedEvaluation, PlannedMemory, RunPlan
from dlio.report.views import parts_of
from dlio.results.mlperf import reason_of
from dlio.results.models.run import SizeRule
from dlio.units import format_bytes, format_seconds, plural

Row = tuple[str, str]


def plan_rows(planned: RunPlan) -> list[Row]:
    rows = [*_training_rows(planned), *_checkpoint_rows(planned.checkpoint)]
    rows += [row for view, part in parts_of(planned) for row in view.plan_rows(part)]
    if planned.size_rule:
        rows.append(("MLPerf Storage", _size_rule(planned.size_rule)))
    return rows


def summary(planned: RunPlan) -> str:
    rows = plan_rows(planned)
    table = columns(rows) + "\n\n" if rows else ""
    return f"{table}{planned.command}"


def _size_rule(rule: SizeRule) -> str:
    least = f"at least {plural(rule.least_files, 'file')}, for {reason_of(rule)}"
    verdict = "This is a trial, too small" if rule.too_small else "This is large enough"
    return f"{least}. {verdict}. Only MLCommons' own code gives official results."


def _memory(memory: PlannedMemory) -> str:
    parts = {
        "queue": memory.queue_bytes,
        "batch in use": memory.batch_bytes,
        "shuffle buffer": memory.shuffle_bytes,
        "samples kept": memory.kept_bytes,
        "as its group's reader": memory.collective_bytes,
    }
    listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
    return f"about {format_bytes(memory.bytes_per_rank)}: {listed}"


def _evaluation(evaluation: PlannedEvaluation) -> str:
    files = f"{plural(evaluation.dataset.files, 'file')}, {format_bytes(evaluation.dataset.bytes)}"
    return f"{files}, in valid/; {plural(evaluation.steps_per_epoch, 'step')}, {plural(evaluation.epochs, 'time')}"


def _training_rows(planned: RunPlan) -> Iterator[Row]:
    dataset = planned.dataset
    train = planned.train
    io = planned.io
    if not (dataset and train and io and planned.memory):
        return
    dataset_keys = planned.workload["dataset"]
    reader_keys = planned.workload["reader"]

    files = plural(dataset.files, file_noun(dataset_keys["format"]))
    size = f"{plural(dataset.samples, 'sample')}, {format_bytes(dataset.bytes)}"
    yield "Dataset", f"{files}, {size}, in {dataset_keys['data_folder']}"
    yield "Access", f"{reader_keys['access']}, {reader_keys['file_access']}, on {plural(planned.ranks, 'rank')}"

    steps = f"{plural(train.epochs, 'epoch')} of {plural(train.steps_per_epoch, 'step')}"
    batch = f"{plural(reader_keys['batch_size'], 'sample')} on {plural(planned.accelerators, 'accelerator')}"
    compute = "a real step" if train.compute_seconds is None else f"{format_seconds(train.compute_seconds)} of compute"
    yield "Steps", f"{steps} of {batch}; {compute}"

    read = f"at least {format_bytes(io.bytes_read)}"
    if io.bytes_per_second_needed:
        read += f", at {format_bytes(io.bytes_per_second_needed)}/s to keep the accelerators busy"
    yield "Read", read
    yield "Memory a rank", _memory(planned.memory)
    if planned.evaluation:
        yield "Evaluation", _evaluation(planned.evaluation)


def _checkpoint_rows(section: PlannedCheckpoints) -> Iterator[Row]:
    if not section.count and not section.read_count:
        return
    assert section.ranks
    assert section.whole_ranks
    size = format_bytes(section.bytes_per_checkpoint or 0)
    if section.parameters:
        yield "Model", f"{section.parameters:,} parameters"
    if section.count:
        yield "Checkpoints", f"{section.count:,} of {size}, which need {format_bytes(section.space_bytes)} of space"
    if section.read_count:
        yield "Restores", f"{section.read_count:,} of {size}"
    ranks = plural(section.ranks, "rank")
    if section.ranks < section.whole_ranks:
        ranks = f"{section.ranks:,} of {section.whole_ranks:,} ranks (a subset)"
    held = ", which torch.save needs in memory" if section.tensor_memory_bytes else ""
    yield "Shares", f"of {ranks}; the largest is {format_bytes(section.largest_rank_bytes or 0)}{held}"
