"""Sentences that several verdicts share."""

import math

from dlio.results.models.io import Io
from dlio.results.verdict.evidence import MOSTLY_PERCENT, Evidence

_WORTH_TELLING = 0.02  # A wait for the first batch of this share of the run is named, since AU leaves it out.


def past_the_cache(run: Evidence) -> str:
    """Return the advice for a run whose data came from memory."""
    if run.io.cached_from == "file system":
        return "To test a storage device, put the dataset on one."
    if run.settings.reader.odirect:
        return "This file system caches even direct reads."
    if run.settings.reader.use_framework_loader:
        evicts = run.settings.reader.cache == "evict"
        return "To test the storage, " + ("let nothing else hold the files." if evicts else "use reader.cache=evict.")
    evicting = "" if run.settings.reader.cache == "evict" else "reader.cache=evict or "
    return f"To test the storage, use {evicting}reader.odirect=true."


def holes(io: Io) -> str | None:
    """Say so if the kernel made up most of the bytes, which is neither a cache's doing nor the storage's."""
    if (io.unwritten_percent or 0) < MOSTLY_PERCENT:
        return None
    return (
        f"{io.unwritten_percent:.0f}% of the bytes are holes in sparse files, which no storage has to fetch. "
        "To test the storage, write real data to them."
    )


def waited(run: Evidence) -> str:
    """Return the beginning of a sentence on how long the steps waited."""
    text = f"Steps waited for data for {run.share('stall_seconds')} of the time"
    if run.train.au_percent and run.time.first_stall_seconds >= _WORTH_TELLING * run.time.seconds:
        text += f" ({run.share('first_stall_seconds')} for an epoch's first batch, which AU leaves out)"
    if len(run.ranks) > 1 and not run.recorded:  # A real job waits for other ranks inside its steps.
        text += f" and for other ranks for {run.share('sync_seconds')}"
    return text


def head_start(run: Evidence) -> str:
    """Return a sentence to add where AU is visibly more than a long run would reach."""
    au = run.train.au_percent
    sustained = run.train.sustained_au_percent
    if au is None or sustained is None or au < sustained + 2:
        return ""
    if math.isclose(run.time.loading_seconds, run.time.first_stall_seconds) and not run.sees_requests:
        return (
            " The first batch took longer than all the steps. If the loader was filling a buffer, a long run could "
            f"fall to an AU of {sustained:.1f}%; if it was only starting, it would keep {au:.1f}%. "
            "More steps would tell."
        )
    return f" The AU of {au:.1f}% rests on data that was read off its clock: a long run would reach {sustained:.1f}%."
