"""The one verdict, for a run, for `dlio.stress` and for a recorded job."""

from dlio.results.checkpoints import describe_writes
from dlio.results.models.checkpoint import Checkpoints
from dlio.results.models.run import Bound, Verdict
from dlio.results.outages import describe_outages
from dlio.results.ranks import BRIEF_SECONDS, describe_straggler
from dlio.results.verdict.cpu import crowding, late_steps, spinning
from dlio.results.verdict.evidence import MOSTLY_PERCENT, Evidence
from dlio.results.verdict.foreign_loader import blame_framework, blame_stressed_loader, own_work
from dlio.results.verdict.reader_pool import blame_reader_pool
from dlio.results.verdict.recorded_job import blame_recorded_job, from_memory
from dlio.results.verdict.throttling import limit_binds, slowed_by
from dlio.results.verdict.wording import head_start, holes, past_the_cache, waited
from dlio.units import format_seconds, plural

_TELLING_AMPLIFICATION = 1.2  # From here on it is worth a sentence, where steps waited for data.


def judge(run: Evidence) -> Verdict:
    """Say what bound steps that have ended well, with the evidence and what to try."""
    bound, text = _bound(run)
    if bound in ("storage", "client") and not run.recorded:
        text += _short_epochs(run) or head_start(run)
        text += _advice_on_reading(run, bound)
    text += _of_the_evaluation(run)
    if retries := run.io.retries:
        text += f" {plural(retries, 'request')} failed and had to be made again, and the times include that."
    if run.time.seconds < BRIEF_SECONDS:
        more = "take more steps" if run.stressed or run.recorded else "use more samples"
        text += f" A run of {format_seconds(run.time.seconds)} is too short to rely on: {more}."
    return Verdict(bound=bound, text=text)


def _bound(run: Evidence) -> tuple[Bound, str]:
    idle = run.idle
    wanted = 100 * run.metric.au
    sustained = _sustained_percent(run)
    with_checkpoints = sustained * (idle.step_seconds / (idle.step_seconds + idle.checkpoint_seconds))
    if with_checkpoints >= wanted:
        return "compute", _kept_up(run)
    if run.checkpoint and (sustained >= wanted or idle.checkpoint_seconds > idle.in_steps_seconds):
        return "checkpoint", _held_by_checkpoints(run, run.checkpoint)
    if run.recorded:
        return blame_recorded_job(run, run.recorded)
    if text := _outage(run):
        return "storage", text
    if not limit_binds(run) and (text := spinning(run) or late_steps(run)):
        return "client", text
    if verdict := _waited_for_ranks(run):
        return verdict
    if run.stressed:
        return blame_stressed_loader(run, run.stressed)
    return blame_reader_pool(run) if run.sees_requests else blame_framework(run)


def _advice_on_reading(run: Evidence, bound: Bound) -> str:
    text = ""
    if (times := run.io.read_amplification or 0) >= _TELLING_AMPLIFICATION:
        streaming = "" if run.settings.reader.access == "stream" else " or reader.access=stream"
        text += f" {times:.1f} times the samples' bytes were read: smaller chunks{streaming} may save that."
    overlap = run.settings.train.overlap
    fast_on_average = run.time.loading_seconds < run.metric.au * run.time.compute_seconds
    if bound == "storage" and overlap and run.sees_requests and not run.train.outages and fast_on_average:
        text += " On average the data came fast enough, so a deeper queue would also do: raise reader.queue_bytes."
    if run.limits.queue_limits_readers:
        text += " The queue's bound in bytes left some readers idle: raise reader.queue_bytes."
    if not overlap and run.steps_take_time:
        text += " With train.overlap=false, all reading is waited for."
    return text


def _outage(run: Evidence) -> str | None:
    """Name the outages if they explain most of the wait for data, and that is the largest loss."""
    outages = run.train.outages
    idle = run.idle
    if not outages or idle.data_seconds < max(run.time.late_seconds, idle.rank_seconds):
        return None
    if sum(outage.seconds for outage in outages) <= idle.data_seconds / 2:
        return None
    if run.stressed:  # A loader that computes for a long time gives no batch either.
        return None if own_work(run, run.stressed) else f"{waited(run)}. {describe_outages(outages, 'the loader')}"
    return f"{waited(run)}. {describe_outages(outages)} Look at the servers and the network, and run again."


def _short_epochs(run: Evidence) -> str:
    """An epoch that gives each reader one request at most shows the storage's latency, and not its pace."""
    train = run.train
    readers = run.readers_a_rank * len(run.ranks)
    if run.settings.reader.read_threads == 1 or not 0 < (run.io.reads or 0) < readers * (train.epoch_count or 1):
        return ""
    return " An epoch has fewer requests than there are readers, so a longer one may well be fed. Take more steps."


def _of_the_evaluation(run: Evidence) -> str:
    evaluation = run.evaluation
    if not evaluation or not 0 < (evaluation.sustained_au_percent or 0) < 100 * run.metric.au:
        return ""
    return f" That is of training. Evaluation fell short, at a sustained AU of {evaluation.sustained_au_percent:.1f}%."


def _has_idle_ranks(run: Evidence) -> bool:
    """Return whether empty steps, which AU leaves out, would by themselves keep it below what is wanted."""
    train = run.train
    return bool(run.steps_without_a_share > (1 - run.metric.au) * train.steps * len(run.ranks))


def _sustained_percent(run: Evidence) -> float:
    train = run.train
    if train.sustained_au_percent is None or _has_idle_ranks(run):
        return float(100 * run.time.compute_seconds / max(run.time.seconds, run.idle.step_seconds))
    return float(train.sustained_au_percent)


def _kept_up(run: Evidence) -> str:
    train = run.train
    computed = f"the accelerators computed for {run.share('compute_seconds')} of the time"
    if train.sustained_au_percent is not None:
        computed += f", at a sustained AU of {train.sustained_au_percent:.1f}%"
    if run.time.checkpoint_seconds:
        computed += f", and checkpoints took {run.share('checkpoint_seconds')} of the time"
        if run.checkpoint and run.checkpoint.durable is False:
            computed += " (not durable)"
    if run.recorded:
        return f"The data kept up: {computed}.{from_memory(run.io)}"
    if run.stressed:
        return f"The loader kept up: {computed}. To find its limit, shorten the step."
    if run.io.reads == 0:
        return f"Nothing was read, and {computed}. That is the most that a run with these steps can reach."
    if run.settings.reader.read_type == "memory" and len(train.epochs) > 1:
        return f"Only the first epoch read, and {computed}. To test the storage, use reader.read_type=on_demand."
    if (cached := run.io.cached_percent or 0) >= MOSTLY_PERCENT and not slowed_by(run):
        advice = past_the_cache(run)
        return f"Reading kept up: {computed}. But {cached:.0f}% of the data came from memory. {advice}"
    if not slowed_by(run) and (sparse := holes(run.io)):
        return f"Reading kept up: {computed}. But {sparse}"
    return f"The storage kept up: {computed}. To find its limit, add accelerators or shorten the step."


def _held_by_checkpoints(run: Evidence, section: Checkpoints) -> str:
    train = run.train
    goodput = f", which left a goodput of {train.goodput_percent:.1f}%" if run.time.compute_seconds else ""
    remedy = "saving in the background, " if run.recorded else "checkpoint.asynchronous=true, "
    background = "" if section.asynchronous else remedy
    outside = (section.blocked_seconds or 0) - (section.write_seconds or 0)
    beside = ""
    if outside > run.time.checkpoint_seconds / 4:
        beside = f" Preparing them and removing older ones took {format_seconds(outside)} more."
    if section.outages:
        beside += f" {describe_outages(section.outages, 'their file system')}"
    return (
        f"Training stood still for checkpoints for {run.share('checkpoint_seconds')} of the time{goodput}. "
        f"{describe_writes(section)}{beside} Try {background}fewer checkpoints, or faster storage for them."
    )


def _waited_for_ranks(run: Evidence) -> tuple[Bound, str] | None:
    """A rank that waits for another one's data waits for data, so only the rest counts as waiting for ranks."""
    train = run.train
    straggler = run.straggler
    for_data = max(run.time.longest_stall_seconds, run.idle.data_seconds)
    if len(run.ranks) == 1:
        return None
    ranks_waited = f"Ranks waited for each other for {run.share('sync_seconds')} of the time"
    if straggler and straggler.cause == "data" and straggler.seconds > for_data / 2:
        return "sync", f"{ranks_waited}. {describe_straggler(straggler)}"
    if run.idle.rank_seconds <= for_data:
        return None
    if straggler:
        return "sync", f"{ranks_waited}. {describe_straggler(straggler)}"
    steps = train.step_seconds
    if run.has_uneven_shards:
        advice = f"{plural(train.empty_steps, 'step')} had no batch: deal the ranks equal shares."
    elif steps.p99 and steps.p50 and steps.p99 > 1.1 * steps.p50:
        advice = (
            f"Each step lasts as long as the slowest rank's, and steps vary: the median is "
            f"{format_seconds(steps.p50)} and the 99th percentile {format_seconds(steps.p99)}. "
            "Check train.computation_time_stdev, and that no host has more ranks than cores."
        )
    elif crowded := crowding(run):
        return "client", f"{ranks_waited}. {crowded}"
    else:
        advice = (
            f"Synchronising took {format_seconds(run.time.sync_seconds / train.steps)} a step. "
            "Try larger batches with longer steps, or fewer ranks with train.accelerators_per_rank."
        )
    return "sync", f"{ranks_waited}, and for their own data for {run.share('stall_seconds')}. {advice}"
