"""Says whether a replay kept the job's pace, and what held it back."""

from dlio.results.models.replay import Replay
from dlio.results.models.run import Bound, Verdict
from dlio.results.verdict.evidence import MOSTLY_PERCENT
from dlio.units import format_seconds

_MOST_BEHIND = 0.05  # of the job's time
_UNNOTICED_SECONDS = 0.01
_TELLING_PERCENT = 10


def kept_pace(replay: Replay) -> bool:
    if replay.behind_seconds is None:
        return False
    return replay.behind_seconds <= max(_MOST_BEHIND * replay.job.seconds / replay.speed, _UNNOTICED_SECONDS)


def _pace_text(replay: Replay) -> str:
    """Return how the replay's time compares with the job's, as the end of a sentence."""
    if replay.behind_seconds is None:
        return f"took {format_seconds(replay.seconds)}"
    at_speed = "" if replay.speed == 1 else f" at speed {replay.speed:g}"
    side = "behind" if replay.behind_seconds > 0 else "ahead of"
    return f"ended {format_seconds(abs(replay.behind_seconds))} {side} the job{at_speed}"


def _left_writes(replay: Replay) -> bool:
    return replay.flush_seconds > max(_MOST_BEHIND * replay.seconds, _UNNOTICED_SECONDS)


def _remarks(replay: Replay) -> str:
    text = ""
    if _left_writes(replay):
        text += f" What the job did not sync took another {format_seconds(replay.flush_seconds)} to reach the storage."
    job_percent = replay.job.cached_percent or 0
    is_behind = replay.behind_seconds is not None and not kept_pace(replay)
    if is_behind and job_percent - (replay.cached_percent or 0) > _TELLING_PERCENT:
        text += f" The job itself had {job_percent:.0f}% of its data from memory."
    return text


def _cause(replay: Replay) -> tuple[Bound, str]:
    is_from_memory = (replay.cached_percent or 0) >= MOSTLY_PERCENT and replay.bytes_read > replay.bytes_written
    if kept_pace(replay):
        if is_from_memory:
            return "compute", "Most of its reads came from memory."
        return "compute", "The page cache took its writes." if _left_writes(replay) else "The storage kept up."
    lost_seconds = replay.behind_seconds or replay.seconds
    if replay.evict_seconds > replay.call_seconds and replay.evict_seconds > lost_seconds / 2:
        return "client", f"Evicting took {format_seconds(replay.evict_seconds)}, which replay.cache=keep leaves out."
    if replay.late_seconds > lost_seconds / 2:
        late = format_seconds(replay.late_seconds)
        return "client", f"A thread lost {late} to its host, which was busy or stopped, and not to the storage."
    if is_from_memory:
        return "client", "Most of its reads came from memory, so this says little of the storage."
    return "storage", "The calls set the pace."


def judge_replay(replay: Replay) -> Verdict:
    bound, cause = _cause(replay)
    calls = f"Its calls took {format_seconds(replay.call_seconds)} over all threads"
    if replay.job.call_seconds is not None:
        calls += f", and the job's {format_seconds(replay.job.call_seconds)}"
    return Verdict(bound=bound, text=f"The replay {_pace_text(replay)}. {calls}. {cause}{_remarks(replay)}")
