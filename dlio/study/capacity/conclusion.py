"""The answer that follows from the trials, and how far it can be trusted."""

from collections.abc import Iterator

from dlio.study.capacity.planning import QUEUES, Ceiling
from dlio.study.capacity.trials import Document, au_text
from dlio.units import plural

_RATES = ("needed_bytes_per_second", "reached_bytes_per_second")
UNANSWERED: Document = dict.fromkeys(("accelerators", "confirmed", "bound", "lower_bound", "text", *_RATES))

_NOT_THE_STORAGE = {"client": "This client", "sync": "Keeping the ranks in step", "dataset": "The dataset's size"}


def _why(fed: Document | None, unfed: Document | None, ceiling: Ceiling, ranks: int) -> tuple[str | None, str]:
    if not unfed:
        assert fed
        if fed["accelerators"] < ceiling.each * ranks:
            return None, "The trials ran out before one went short of data."
        return ceiling.bound, ceiling.text
    count = unfed["accelerators"]
    au = f"AU was {au_text(unfed['au_percent'])}. {unfed['text']}"
    if fed or count > ranks:
        gap = count - (fed["accelerators"] if fed else 0) > ranks
        unsettled = " The trials ran out before the counts between were settled." * gap
        return unfed["bound"], f"With {count:,}, {au}{unsettled}"
    if ranks == 1:
        return unfed["bound"], f"Not even one is fed: {au}"
    return unfed["bound"], f"Not even one a rank is fed: {au} To try fewer than {ranks:,}, start fewer ranks."


def _doubts(last: Document, *, confirmed: bool) -> Iterator[str]:
    """`last` is the trial that the answer rests on."""
    yield from last["warnings"]
    if not confirmed:
        yield "The answer is not confirmed: longer trials kept falling short. The storage's speed may vary with time."
    if last["samples"] / last["epochs"] < QUEUES * last["queue_samples"]:
        yield (
            f"The dataset holds less than {QUEUES} queues for {plural(last['accelerators'], 'accelerator')}, so trials "
            f"took several epochs, of {plural(last['steps'] // last['epochs'], 'step')} each. "
            "More samples give a surer answer."
        )
    if not last["fresh"]:
        yield "Trials read some data again, which a server's or a device's cache may have held. More data avoids that."


def conclude(fed: Document | None, unfed: Document | None, ceiling: Ceiling, ranks: int) -> tuple[Document, list[str]]:
    """Return the answer and warnings, from the largest trial that was fed and the next that was not."""
    last = fed or unfed
    assert last
    bound, text = _why(fed, unfed, ceiling, ranks)
    confirmed = last["long"] and (last["fed"] or last["accelerators"] == ranks)
    if last["from_memory"] and (not unfed or unfed["from_memory"]):
        text += " A cache, or holes in sparse files, served the data, so the answer describes this host's memory."
    if bound in _NOT_THE_STORAGE:
        text += f" {_NOT_THE_STORAGE[bound]} was the limit, not the storage, so the answer is a lower bound."
    answer = {"accelerators": fed["accelerators"] if fed else 0, "confirmed": confirmed, "bound": bound}
    answer |= {"lower_bound": bound != "storage", "text": text} | {rate: last[rate] for rate in _RATES}
    return answer, list(_doubts(last, confirmed=confirmed))
