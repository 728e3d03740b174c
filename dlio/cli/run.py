"""`dlio run`."""

import gc
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlio.cli.arguments import Parser, workload_from
from dlio.cli.checkpoints import result_rows
from dlio.cli.real_step import model_rows
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.results.time_breakdown import PARTS, share, visible_parts
from dlio.runner import Job
from dlio.units import format_bytes, format_seconds, plural
from dlio.workload import Workload


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio run", "Generate a dataset if asked, run the training loop and report.", terminal)
    parser.add_workload()
    run(workload_from(parser.parse_intermixed_args(words), terminal), terminal)


def run(workload: Workload, terminal: Terminal, warnings: Sequence[str] = ()) -> None:
    gc.freeze()  # a full collection through all that was imported would stop the steps for 30 ms
    job = Job(workload, terminal.cluster, terminal, warnings)

    def answer() -> None:
        if job.document:
            terminal.answer(job.document, lambda result: summary(result, job.written))

    terminal.execute(job.execute, answer)


def summary(result: dict[str, Any], written: Path | None) -> str:
    if result["status"] == "failed" or not result["train"]:
        return ""
    rows = (_training_rows(result) if result["train"]["samples"] else []) + result_rows(result)
    if not rows:
        return ""
    if hosts := result["monitor"]:
        rows.append(("Monitor", _peaks(hosts)))
    if result["verdict"]["text"]:
        rows.append(("Verdict", result["verdict"]["text"]))
    rows += _profile_rows(result)
    if written:
        rows.append(("Result", str(written)))
    return columns(rows)


def _profile_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    profile = result["profile"] or {}
    rows = []
    if (darshan := profile.get("darshan")) and darshan["reads"] is not None:
        theirs, ours = (
            "cannot count a framework's reads"
            if each["reads"] is None
            else f"counts {each['bytes_read']:,} bytes in {plural(each['reads'], 'read')}"
            for each in (darshan, result["io"])
        )
        rows.append(("Darshan", f"{theirs}; dlio {ours}"))
    if profile.get("trace"):
        rows.append(("Trace", f"{profile['trace']}, for ui.perfetto.dev"))
    if profile.get("scalars"):
        rows.append(("TensorBoard", f"tensorboard --logdir {shlex.quote(profile['folder'])}"))
    return rows


def _peaks(hosts: list[dict[str, Any]]) -> str:
    gpus = [gpu for host in hosts for gpu in host["gpus"] or ()]
    peaks = []
    for name, sources, series, words in (
        ("CPU", hosts, "cpu_percent", "{:.0f}%".format),
        ("memory", hosts, "memory_used_bytes", format_bytes),
        ("disk reads", hosts, "disk_read_bytes_per_second", lambda rate: f"{format_bytes(rate)}/s"),
        ("network in", hosts, "network_receive_bytes_per_second", lambda rate: f"{format_bytes(rate)}/s"),
        ("GPU", gpus, "use_percent", "{:.0f}%".format),
    ):
        if known := [value for source in sources for value in source[series] or () if value is not None]:
            peaks.append(f"{name} {words(max(known))}")
    return f"a host's peaks: {', '.join(peaks)}"


def _training_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    train = result["train"]
    io = result["io"]
    keys = result["workload"]
    dataset = result["dataset"]
    reader = keys["reader"]
    au = train["au_percent"]
    seconds = train["seconds"]
    if not keys["train"]["computation_time"] and not result["model"]:
        utilisation = "none to measure: train.computation_time is 0"
    else:
        utilisation = "needs more steps in an epoch than it leaves out" if au is None else f"{au:.1f}%"
        if au is not None:
            utilisation += f"; sustained {train['sustained_au_percent']:.1f}%"
        if train["checkpoint_seconds"]:
            utilisation += f"; goodput, with checkpoints, {train['goodput_percent']:.1f}%"
    cached = "" if io["cached_percent"] is None else f", {io['cached_percent']:.0f}% from memory"
    if (io["unwritten_percent"] or 0) >= 1:
        cached += f", {io['unwritten_percent']:.0f}% from holes in sparse files"
    if io["network_bytes_read"] is not None:
        cached += f"; {format_bytes(io['network_bytes_read'])} came over the network"
    rate = f"{train['samples_per_second']:,.1f} samples/s"
    files = plural(dataset["files"], keys["dataset"]["format"] + " file")
    synthetic = reader["data_loader"] == "synthetic"
    if synthetic:
        read = "nothing"
    elif io["bytes_read"] is None:
        rate += f", {format_bytes(train['sample_bytes'] / train['samples'] * train['samples_per_second'])}/s of samples"
        read = f"by {'tf.data' if reader['access'] == 'stream' else 'a DataLoader'}, whose requests are not counted"
    else:
        rate += f", {format_bytes(io['bytes_per_second'])}/s"
        read = f"{format_bytes(io['bytes_read'])} in {plural(io['reads'], 'request')}"
    rows = [
        (
            "Dataset",
            f"{'synthetic' if synthetic else files}, {plural(dataset['samples'], 'sample')}, "
            f"{format_bytes(dataset['bytes'])}; {reader['access']} access",
        ),
        (
            "Run",
            f"{plural(result['accelerators'], 'accelerator')}, {plural(len(train['epochs']), 'epoch')}, "
            f"{plural(train['steps'], 'step')} with batches of up to {plural(reader['batch_size'], 'sample')}, "
            f"in {format_seconds(seconds)}",
        ),
        *model_rows(result),
        ("Throughput", rate),
        ("Utilisation (AU)", utilisation),
        ("Time", ", ".join(f"{share(train, field)} {PARTS[field]}" for field in visible_parts(train))),
        ("Read", read + cached),
    ]
    if io["reads"]:
        median, tail = (format_seconds(io["read_seconds"][name]) for name in ("p50", "p99"))
        opening = f"; an open, median {format_seconds(io['open_seconds']['p50'])}" if io["opens"] else ""
        rows.append(("Request time", f"median {median}, 99th percentile {tail}{opening}"))
    if (evaluation := result["evaluation"]) and evaluation["samples"]:
        figures = (
            f"after {plural(len(evaluation['epochs']), 'epoch')}, {evaluation['samples_per_second']:,.1f} samples/s"
        )
        timed = (keys["evaluation"]["eval_time"] or result["model"]) and evaluation["au_percent"] is not None
        rows.append(("Evaluation", figures + (f", AU {evaluation['au_percent']:.1f}%" if timed else "")))
    if rule := result["size_rule"]:
        size = "a trial, too small for the rules" if rule["too_small"] else "as large as the rules require"
        rows.append(("MLPerf Storage", f"{size}; not an official result"))
    if shared := result["collective"]:
        merged = f"{shared['requests_before_merging']:,} requests merged into {shared['requests_after_merging']:,}"
        sent = f"{format_bytes(shared['bytes_sent'])} sent in {format_seconds(shared['send_seconds'])}"
        rows.append(("Collective", f"{plural(len(shared['groups']), 'group')}; {merged}; {sent}"))
    return rows
