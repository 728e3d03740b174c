"""What bound a run, in plain words, from the figures in its result."""

import math
from collections.abc import Mapping
from typing import Any

from dlio.meters.checkpoints import describe_writes
from dlio.results.outages import describe_outages
from dlio.results.stall_breakdown import StallBreakdown
from dlio.results.straggler import BRIEF_SECONDS, straggling
from dlio.results.throttling import slowed_by
from dlio.results.time_breakdown import share
from dlio.results.verdict_cpu import crowding, late_steps, spinning
from dlio.results.verdict_io import ReaderLimits, holes, limit_binds, outage, past_the_cache, waited_for_data
from dlio.units import format_seconds, plural
from dlio.workload import Workload
from dlio.workload.keys.real_model import takes_time

MOST_AMPLIFICATION = 1.5
_TELLING_AMPLIFICATION = 1.2  # where steps waited for data

Document = Mapping[str, Any]


def judge(workload: Workload, result: Document, limits: ReaderLimits) -> dict[str, str | None]:
    train = result["train"]
    if result["status"] != "ok" or not train["samples"]:
        return {"bound": None, "text": None}
    bound, text = _bound(workload, result, limits)
    short_of_data = bound in ("storage", "client")
    if short_of_data:
        text += _short_epochs(workload, result) or head_start(train, unseen_loader=workload.reader.use_framework_loader)
    if (times := result["io"]["read_amplification"] or 0) >= _TELLING_AMPLIFICATION and short_of_data:
        text += (
            f" {times:.1f} times the samples' bytes were read: smaller chunks or reader.access=stream may save that."
        )
    if bound == "storage":
        text += _uneven_arrivals(workload, result)
    text += _of_the_evaluation(workload, result)
    if retries := result["io"].get("retries"):
        text += f" {plural(retries, 'request')} failed and had to be made again, and the times include that."
    if limits.cramped and short_of_data:
        text += " The queue's bound in bytes left some readers idle: raise reader.queue_bytes."
    if not workload.train.overlap and takes_time(workload) and short_of_data:
        text += " With train.overlap=false, all reading is waited for."
    if train["seconds"] < BRIEF_SECONDS:
        text += f" A run of {format_seconds(train['seconds'])} is too short to rely on: use more samples."
    return {"bound": bound, "text": text}


def _short_epochs(workload: Workload, result: Document) -> str:
    """An epoch that gives each reader one request at most shows the storage's latency, and not its pace."""
    train = result["train"]
    readers = workload.reader.read_threads * result["accelerators"]
    if workload.reader.read_threads == 1 or not 0 < (result["io"]["reads"] or 0) < readers * len(train["epochs"]):
        return ""
    return " An epoch has fewer requests than there are readers, so a longer one may well be fed. Take more steps."


def _uneven_arrivals(workload: Workload, result: Document) -> str:
    train = result["train"]
    seen = workload.train.overlap and not workload.reader.use_framework_loader and not train["outages"]
    if not seen or train["loading_seconds"] >= workload.metric.au * train["compute_seconds"]:
        return ""
    return " On average the data came fast enough, so a deeper queue would also do: raise reader.queue_bytes."


def _of_the_evaluation(workload: Workload, result: Document) -> str:
    evaluation = result["evaluation"]
    if not evaluation or not 0 < (evaluation["sustained_au_percent"] or 0) < 100 * workload.metric.au:
        return ""
    return (
        f" That is of training. Evaluation fell short, at a sustained AU of {evaluation['sustained_au_percent']:.1f}%."
    )


def head_start(train: Document, *, unseen_loader: bool) -> str:
    """Return a sentence to add where AU is visibly more than a long run would reach."""
    if train["au_percent"] is None or train["au_percent"] < train["sustained_au_percent"] + 2:
        return ""
    if math.isclose(train["loading_seconds"], train["first_stall_seconds"]) and unseen_loader:
        return (
            " The first batch took longer than all the steps. If the loader was filling a buffer, a long run could "
            f"fall to an AU of {train['sustained_au_percent']:.1f}%; if it was only starting, it would keep "
            f"{train['au_percent']:.1f}%. More steps would tell."
        )
    return (
        f" The AU of {train['au_percent']:.1f}% rests on data that was read off its clock: "
        f"a long run would reach {train['sustained_au_percent']:.1f}%."
    )


def _bound(workload: Workload, result: Document, limits: ReaderLimits) -> tuple[str, str]:
    losses = StallBreakdown.of(result)
    wanted = 100 * workload.metric.au
    sustained = _sustained_percent(workload, result, losses)
    with_checkpoints = sustained * (losses.step_seconds / (losses.step_seconds + losses.checkpoint_seconds))
    if with_checkpoints >= wanted:
        return "compute", _kept_up(workload, result)
    if sustained >= wanted or losses.checkpoint_seconds > losses.in_steps_seconds:
        return "checkpoint", _held_by_checkpoints(workload, result)
    if text := outage(result, losses):
        return "storage", text
    if not limit_binds(workload, result, losses) and (text := spinning(workload, result) or late_steps(result, losses)):
        return "client", text
    return _waited_for_ranks(result, losses) or waited_for_data(workload, result, losses, limits)


def _has_idle_ranks(workload: Workload, result: Document) -> bool:
    """Return whether empty steps, which AU leaves out, would by themselves keep it below what is wanted."""
    train = result["train"]
    return bool(train["empty_steps"] > (1 - workload.metric.au) * train["steps"] * result["ranks"])


def _sustained_percent(workload: Workload, result: Document, losses: StallBreakdown) -> float:
    train = result["train"]
    if train["sustained_au_percent"] is None or _has_idle_ranks(workload, result):
        return float(100 * train["compute_seconds"] / max(train["seconds"], losses.step_seconds))
    return float(train["sustained_au_percent"])


def _kept_up(workload: Workload, result: Document) -> str:
    train = result["train"]
    computed = f"the accelerators computed for {share(train, 'compute_seconds')} of the time"
    if train["sustained_au_percent"] is not None:
        computed += f", at a sustained AU of {train['sustained_au_percent']:.1f}%"
    if train["checkpoint_seconds"]:
        computed += f", and checkpoints took {share(train, 'checkpoint_seconds')} of the time"
        computed += " (not durable)" * (result["checkpoint"]["durable"] is False)
    if result["io"]["reads"] == 0:
        return f"Nothing was read, and {computed}. That is the most that a run with these steps can reach."
    if workload.reader.read_type == "memory" and workload.train.epochs > 1:
        return f"Only the first epoch read, and {computed}. To test the storage, use reader.read_type=on_demand."
    if (cached := result["io"]["cached_percent"] or 0) >= 50 and not slowed_by(workload, result):
        advice = past_the_cache(workload, result["io"])
        return f"Reading kept up: {computed}. But {cached:.0f}% of the data came from memory. {advice}"
    if not slowed_by(workload, result) and (sparse := holes(result["io"])):
        return f"Reading kept up: {computed}. But {sparse}"
    return f"The storage kept up: {computed}. To find its limit, add accelerators or shorten the step."


def _held_by_checkpoints(workload: Workload, result: Document) -> str:
    train = result["train"]
    goodput = f", which left a goodput of {train['goodput_percent']:.1f}%" * bool(train["compute_seconds"])
    background = "" if workload.checkpoint.asynchronous else "checkpoint.asynchronous=true, "
    section = result["checkpoint"]
    outside = (section["blocked_seconds"] or 0) - (section["write_seconds"] or 0)
    beside = ""
    if outside > train["checkpoint_seconds"] / 4:
        beside = f" Preparing them and removing older ones took {format_seconds(outside)} more."
    if section["outages"]:
        beside += f" {describe_outages(section['outages'], 'their file system')}"
    return (
        f"Training stood still for checkpoints for {share(train, 'checkpoint_seconds')} of the time{goodput}. "
        f"{describe_writes(section)}{beside} Try {background}fewer checkpoints, or faster storage for them."
    )


def _waited_for_ranks(result: Document, losses: StallBreakdown) -> tuple[str, str] | None:
    """A rank that waits for another one's data waits for data, so only the rest counts as waiting for ranks."""
    train = result["train"]
    straggler = result["straggler"]
    for_data = max(train["longest_stall_seconds"], losses.data_seconds)
    if result["ranks"] == 1:
        return None
    waited = f"Ranks waited for each other for {share(train, 'sync_seconds')} of the time"
    if straggler and straggler["cause"] == "data" and straggler["seconds"] > for_data / 2:
        return "sync", f"{waited}. {straggling(result)}"
    if losses.rank_seconds <= for_data:
        return None
    if straggler:
        return "sync", f"{waited}. {straggling(result)}"
    steps = train["step_seconds"]
    if train["empty_steps"] > 0.05 * train["steps"] * result["ranks"]:
        advice = f"{plural(train['empty_steps'], 'step')} had no batch: deal the ranks equal shares."
    elif steps["p99"] > 1.1 * steps["p50"]:
        advice = (
            f"Each step lasts as long as the slowest rank's, and steps vary: the median is "
            f"{format_seconds(steps['p50'])} and the 99th percentile {format_seconds(steps['p99'])}. "
            "Check train.computation_time_stdev, and that no host has more ranks than cores."
        )
    elif crowded := crowding(result):
        return "client", f"{waited}. {crowded}"
    else:
        advice = (
            f"Synchronising took {format_seconds(train['sync_seconds'] / train['steps'])} a step. "
            "Try larger batches with longer steps, or fewer ranks with train.accelerators_per_rank."
        )
    return "sync", f"{waited}, and for their own data for {share(train, 'stall_seconds')}. {advice}"
