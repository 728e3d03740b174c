"""A run's result as the table that `dlio run` prints."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dlio.cli.text import columns, file_noun
from dlio.results.checkpoints import describe_place
from dlio.results.models.checkpoint import Checkpoints, StepSubset, Transfer
from dlio.results.models.io import Io
from dlio.results.models.real_step import RealStepFigures
from dlio.results.models.run import RunResult
from dlio.results.models.steady import Steady
from dlio.results.models.steps import Spread, Train
from dlio.results.models.system import HostMonitor, Series
from dlio.results.models.timeline import ProfilerOutput
from dlio.results.time_breakdown import PARTS, share, visible_parts
from dlio.units import format_bytes, format_seconds, plural
from dlio.workload import Workload
from dlio.workload.keys.inference import inference_sections

Row = tuple[str, str]


def summary(result: RunResult, workload: Workload, written: Path | None) -> str:
    """Return nothing for a run that failed, or that only generated."""
    if result.status == "failed" or not result.train or not result.io:
        return ""
    rows = list(_training_rows(result, workload, result.train, result.io)) if result.train.samples else []
    if result.checkpoint:
        rows += _checkpoint_rows(result.checkpoint, result.ranks)
    if inference_sections(workload):
        from dlio.report.views import parts_of

        rows += [row for view, part in parts_of(result) for row in view.summary_rows(part)]
    for name, part in result.phases.items():
        rows.append((name, ", ".join(f"{field} {value}" for field, value in part.items())))
    if not rows:
        return ""
    if result.steady:
        rows.append(("Steady" if result.steady.reached else "Not steady", _steady(result.steady)))
    if result.monitor:
        rows.append(("Monitor", _peaks(result.monitor)))
    if result.verdict.text:
        rows.append(("Verdict", result.verdict.text))
    if result.profile:
        rows += _profile_rows(result.profile, result.io)
    if written:
        rows.append(("Result", str(written)))
    return columns(rows)


def _typical_and_tail(times: Spread) -> str:
    return f"median {format_seconds(times.p50 or 0)}, 99th percentile {format_seconds(times.p99 or 0)}"


def _steady(steady: Steady) -> str:
    parts = []
    if steady.samples_per_second:
        parts.append(f"{steady.samples_per_second:,.1f} samples/s")
    if steady.requests_per_second:
        parts.append(f"{steady.requests_per_second:,.1f} requests/s")
    if steady.bytes_per_second:
        parts.append(f"{format_bytes(steady.bytes_per_second)}/s")
    tails = {
        "a first token": steady.first_token_seconds,
        "a read": steady.read_seconds,
        "a write": steady.write_seconds,
    }
    parts += [f"p99 of {name} {format_seconds(times.p99)}" for name, times in tails.items() if times.p99 is not None]
    start = f"after {format_seconds(steady.start_seconds)}" if steady.start_seconds else "from the start"
    return f"{start}, within {steady.variation_percent:.1f}%: {', '.join(parts)}"


def _utilisation(train: Train, *, steps_take_time: bool) -> str:
    if not steps_take_time:
        return "none to measure: train.computation_time is 0"
    if train.au_percent is None:
        text = "needs more steps in an epoch than it leaves out"
    else:
        text = f"{train.au_percent:.1f}%; sustained {train.sustained_au_percent:.1f}%"
    if train.checkpoint_seconds:
        text += f"; goodput, with checkpoints, {train.goodput_percent:.1f}%"
    return text


def _origin(io: Io) -> str:
    text = "" if io.cached_percent is None else f", {io.cached_percent:.0f}% from memory"
    if (io.unwritten_percent or 0) >= 1:
        text += f", {io.unwritten_percent:.0f}% from holes in sparse files"
    if io.network_bytes_read is not None:
        text += f"; {format_bytes(io.network_bytes_read)} came over the network"
    return text


def _training_rows(result: RunResult, workload: Workload, train: Train, io: Io) -> Iterator[Row]:
    reader = workload.reader
    synthetic = reader.data_loader == "synthetic"
    samples_per_second = train.samples_per_second or 0
    rate = f"{samples_per_second:,.1f} samples/s"
    if synthetic:
        read = "nothing"
    elif io.bytes_read is None:
        rate += f", {format_bytes(train.sample_bytes / train.samples * samples_per_second)}/s of samples"
        read = f"by {'tf.data' if reader.access == 'stream' else 'a DataLoader'}, whose requests are not counted"
    else:
        rate += f", {format_bytes(io.bytes_per_second or 0)}/s"
        read = f"{format_bytes(io.bytes_read)} in {plural(io.reads or 0, 'request')}"
    if dataset := result.dataset:
        files = "synthetic" if synthetic else plural(dataset.files, file_noun(workload.dataset.format))
        yield (
            "Dataset",
            f"{files}, {plural(dataset.samples, 'sample')}, {format_bytes(dataset.bytes)}; {reader.access} access",
        )
    size = f"{plural(result.accelerators, 'accelerator')}, {plural(train.epoch_count or len(train.epochs), 'epoch')}"
    steps = f"{plural(train.steps, 'step')} with batches of up to {plural(reader.batch_size, 'sample')}"
    yield "Run", f"{size}, {steps}, in {format_seconds(train.seconds or 0)}"
    if result.model:
        yield from model_rows(result.model)
    yield "Throughput", rate
    yield "Utilisation (AU)", _utilisation(train, steps_take_time=bool(workload.train.computation_time or result.model))
    yield "Time", ", ".join(f"{share(train, field)} {PARTS[field]}" for field in visible_parts(train))
    yield "Read", read + _origin(io)
    if io.reads:
        opening = f"; an open, median {format_seconds(io.open_seconds.p50 or 0)}" if io.opens else ""
        yield "Request time", _typical_and_tail(io.read_seconds) + opening
    if io.opens_per_second:
        others = f"{io.metadata_calls_per_second or 0:,.1f} other calls/s"
        yield "Metadata", f"{io.opens_per_second:,.1f} opens/s, {others}"
    if (evaluation := result.evaluation) and evaluation.samples:
        evaluated = plural(evaluation.epoch_count or len(evaluation.epochs), "epoch")
        figures = f"after {evaluated}, {evaluation.samples_per_second:,.1f} samples/s"
        timed = (workload.evaluation.eval_time or result.model) and evaluation.au_percent is not None
        yield "Evaluation", figures + (f", AU {evaluation.au_percent:.1f}%" if timed else "")
    if rule := result.size_rule:
        size = "a trial, too small for the rules" if rule.too_small else "as large as the rules require"
        yield "MLPerf Storage", f"{size}; not an official result"
    if shared := result.collective:
        merged = f"{shared.requests_before_merging:,} requests merged into {shared.requests_after_merging:,}"
        sent = f"{format_bytes(shared.bytes_sent)} sent in {format_seconds(shared.send_seconds)}"
        yield "Collective", f"{plural(len(shared.groups), 'group')}; {merged}; {sent}"


def model_rows(model: RealStepFigures) -> Iterator[Row]:
    size = "" if model.parameters is None else f", {model.parameters:,} parameters"
    device = f"{model.device} ({model.device_name})" if model.device_name else model.device
    framework = f"{model.framework} {model.framework_version}"
    yield (
        "Model",
        f"{model.name}{size}; {model.phase} in {framework}, {model.precision or 'as it was built'}, on {device}",
    )
    if model.python:
        yield "Worker", "; ".join(filter(None, (model.framework_build, model.python)))
    if model.latency_seconds:
        yield "Latency", _typical_and_tail(model.latency_seconds.extended(Spread))
    if model.first_loss is not None and model.last_loss is not None:
        equal = "; the ranks' weights are equal" if model.weights_equal else ""
        yield "Loss", f"from {model.first_loss:.4g} to {model.last_loss:.4g}{equal}"


def _transfers(transfers: Sequence[Transfer], size: int, seconds: float) -> str:
    count = sum(transfer.merged for transfer in transfers)
    text = f"{count:,}, {format_bytes(size)} in {format_seconds(seconds)}: {format_bytes(size / seconds)}/s"
    times = [transfer.seconds / transfer.merged for transfer in transfers]
    return text + (f", each {format_seconds(min(times))} to {format_seconds(max(times))}" if times[1:] else "")


def _pace(steps: StepSubset) -> str:
    stall = format_seconds(max(0, steps.stall_seconds_per_step or 0))
    return f"{steps.samples_per_second:,.1f} samples/s and a wait of {stall} a step"


def _checkpoint_rows(section: Checkpoints, ranks: int) -> Iterator[Row]:
    if section.write_seconds:
        written = _transfers(section.writes, section.bytes_written, section.write_seconds)
        yield "Checkpoints", f"{written}; {'durable' if section.durable else 'not durable'}"
        fsync = section.fsync_seconds.p50
        syncing = "" if fsync is None else f"; an fsync, median {format_seconds(fsync)}"
        yield "Write request", _typical_and_tail(section.write_request_seconds) + syncing
    if section.read_seconds:
        cached = "" if section.cached_percent is None else f", {section.cached_percent:.0f}% from memory"
        yield "Restores", f"{_transfers(section.reads, section.bytes_read, section.read_seconds)}; verified{cached}"
    if section.write_seconds or section.read_seconds:
        yield "Checkpoint folder", describe_place(section)
        if section.subset:
            yield "Subset", f"the shares of {ranks:,} of {section.whole_ranks:,} ranks"
    if overlap := section.asynchronous:
        last = f", and {format_seconds(overlap.drain_seconds)} for the last" if overlap.drain_seconds else ""
        yield "Training blocked", f"{format_seconds(section.blocked_seconds or 0)}, by asynchronous checkpoints{last}"
        if overlap.slowdown_percent is not None:
            during = _pace(overlap.during_writes)
            yield "Cost to readers", f"{during} during writes; {_pace(overlap.between_writes)} between them"


def _counted(bytes_read: int | None, reads: int | None) -> str:
    if reads is None:
        return "cannot count a framework's reads"
    return f"counts {bytes_read:,} bytes in {plural(reads, 'read')}"


def _profile_rows(profile: ProfilerOutput, io: Io) -> Iterator[Row]:
    if (darshan := profile.darshan) and darshan.reads is not None:
        yield "Darshan", f"{_counted(darshan.bytes_read, darshan.reads)}; dlio {_counted(io.bytes_read, io.reads)}"
    if profile.trace:
        yield "Trace", f"{profile.trace}, for ui.perfetto.dev"
    if profile.scalars:
        yield "TensorBoard", f"tensorboard --logdir {shlex.quote(profile.folder)}"


def _peaks(hosts: list[HostMonitor]) -> str:
    def rate(bytes_per_second: float) -> str:
        return f"{format_bytes(bytes_per_second)}/s"

    figures: list[tuple[str, list[Series], Callable[[float], str]]] = [
        ("CPU", [host.cpu_percent for host in hosts], "{:.0f}%".format),
        ("memory", [host.memory_used_bytes for host in hosts], format_bytes),
        ("disk reads", [host.disk_read_bytes_per_second for host in hosts], rate),
        ("network in", [host.network_receive_bytes_per_second for host in hosts], rate),
        ("GPU", [gpu.use_percent for host in hosts for gpu in host.gpus or ()], "{:.0f}%".format),
    ]
    peaks = []
    for name, all_series, words in figures:
        if known := [value for series in all_series for value in series or () if value is not None]:
            peaks.append(f"{name} {words(max(known))}")
    return f"a host's peaks: {', '.join(peaks)}"
