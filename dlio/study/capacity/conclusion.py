"""The answer that follows from the trials, and how far it can be trusted."""

from collections.abc import Iterator

from dlio.results.models.capacity import CapacityBound, CapacityResult, TrialResult
from dlio.study.capacity.planning import QUEUES_PER_TRIAL, Ceiling
from dlio.study.capacity.trials import au_text
from dlio.units import plural

_NOT_THE_STORAGE = {"client": "This client", "sync": "Keeping the ranks in step", "dataset": "The dataset's size"}


def _bound_and_text(
    fed: TrialResult | None, unfed: TrialResult | None, ceiling: Ceiling, ranks: int
) -> tuple[CapacityBound | None, str]:
    most_fed = fed.accelerators if fed else 0
    if not unfed:
        if most_fed < ceiling.per_rank * ranks:
            return None, "The trials ran out before one went short of data."
        return ceiling.bound, ceiling.text
    evidence = f"AU was {au_text(unfed.au_percent)}. {unfed.text}"
    if fed or unfed.accelerators > ranks:
        text = f"With {unfed.accelerators:,}, {evidence}"
        if unfed.accelerators - most_fed > ranks:
            text += " The trials ran out before the counts between were settled."
    elif ranks == 1:
        text = f"Not even one is fed: {evidence}"
    else:
        text = f"Not even one a rank is fed: {evidence} To try fewer than {ranks:,}, start fewer ranks."
    return unfed.bound, text


def _warnings(deciding: TrialResult, *, confirmed: bool) -> Iterator[str]:
    yield from deciding.warnings
    if not confirmed:
        yield "The answer is not confirmed: longer trials kept falling short. The storage's speed may vary with time."
    if deciding.samples / deciding.epochs < QUEUES_PER_TRIAL * deciding.queue_samples:
        yield (
            f"The dataset holds less than {QUEUES_PER_TRIAL} queues for "
            f"{plural(deciding.accelerators, 'accelerator')}, so trials took several epochs, of "
            f"{plural(deciding.steps // deciding.epochs, 'step')} each. More samples give a surer answer."
        )
    if not deciding.fresh:
        yield "Trials read some data again, which a server's or a device's cache may have held. More data avoids that."


def conclude(result: CapacityResult, fed: TrialResult | None, unfed: TrialResult | None, ceiling: Ceiling) -> None:
    """Fill in the answer and its warnings, from the largest trial that was fed and the next that was not."""
    deciding = fed or unfed
    assert deciding
    bound, text = _bound_and_text(fed, unfed, ceiling, result.ranks)
    if deciding.from_memory and (not unfed or unfed.from_memory):
        text += " A cache, or holes in sparse files, served the data, so the answer describes this host's memory."
    if bound in _NOT_THE_STORAGE:
        text += f" {_NOT_THE_STORAGE[bound]} was the limit, not the storage, so the answer is a lower bound."
    result.accelerators = fed.accelerators if fed else 0
    result.confirmed = deciding.long and (deciding.fed or deciding.accelerators == result.ranks)
    result.bound = bound
    result.lower_bound = bound != "storage"
    result.text = text
    result.needed_bytes_per_second = deciding.needed_bytes_per_second
    result.reached_bytes_per_second = deciding.reached_bytes_per_second
    result.warnings += _warnings(deciding, confirmed=result.confirmed)
