"""Chooses the `dataset` keys that generate the like of a dataset, with no name or byte of its own.

An imitation is built to have the original's cost, and is then checked. What it misses by corrects the next attempt.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from dlio.dataset.discovery import Dataset
from dlio.study.dataset_imitation.costs import costs_of, shuffled_cost, whole_trials_of
from dlio.study.dataset_imitation.counts import nearby_counts
from dlio.study.dataset_imitation.epoch_cost import Cost
from dlio.study.dataset_imitation.fitting import TOLERANCE
from dlio.study.dataset_imitation.free_layout import free_imitation, free_plans
from dlio.study.dataset_imitation.keys import Imitation, Subject, like_imitation
from dlio.study.dataset_imitation.original import Original
from dlio.workload import Parameters

_CLOSE_ENOUGH = 0.04
_GOOD_ENOUGH = 0.048  # to keep the original's counts and layout
_SMALLEST_CORRECTION = 0.01
_CORRECTIONS = 3
_MOST_VARIATIONS = 40
_VARIATIONS_OF_HDF5 = 4  # It has the free layout to turn to.
_LONGEST_SEARCH = 8  # in times the longest trial


class _Checked(NamedTuple):
    """An imitation, and its cost as a share of the original's."""

    imitation: Imitation
    costs: list[Cost]  # of each part
    share: Cost
    shuffled_share: Cost | None  # where that may differ

    @property
    def error(self) -> float:
        return max(abs(figure - 1) for figure in (*self.share, *(self.shuffled_share or ())))


def _checked(subject: Subject, imitation: Imitation) -> _Checked:
    costs = costs_of(subject, imitation)
    shuffled = subject.shuffled
    shuffled_share = shuffled_cost(shuffled, imitation, costs).over(Cost.total(shuffled.costs)) if shuffled else None
    return _Checked(imitation, costs, Cost.total(costs).over(Cost.total(subject.costs)), shuffled_share)


def _corrected(subject: Subject, build: Callable[[list[Cost]], Imitation], wanted: list[Cost]) -> Iterator[_Checked]:
    """Yield what `build` makes of the cost that is `wanted` of each part, and then of corrected costs."""
    aims = wanted
    built: list[Imitation] = []
    while len(built) <= _CORRECTIONS and (imitation := build(aims)) not in built:
        built.append(imitation)
        found = _checked(subject, imitation)
        yield found
        figures = zip(aims, wanted, found.costs, strict=True)
        corrected = [Cost(*np.multiply(aim, own.over(got)).tolist()) for aim, own, got in figures]
        if np.allclose(corrected, aims, rtol=_SMALLEST_CORRECTION):
            return
        aims = corrected


def _varied(subject: Subject, best: _Checked) -> Iterator[_Checked]:
    """Yield an imitation with other counts of files and samples, which move the ends of its requests."""
    most = min(_MOST_VARIATIONS, int(_LONGEST_SEARCH * max(whole_trials_of(best.imitation), 1)))
    if abs(best.share.bytes - 1) <= 2 * TOLERANCE:
        for files, rows in nearby_counts(subject.index.samples, *best.imitation.counts)[:most]:
            yield _checked(subject, best.imitation.with_counts(files, rows))


def _free(subject: Subject) -> Iterator[_Checked]:
    for plan in free_plans(subject):
        yield from _corrected(subject, partial(free_imitation, plan), plan.costs)


def _nearest(attempts: Iterable[_Checked], enough: float) -> _Checked:
    """Return the first attempt whose error is small `enough`, or else the best."""
    tried = []
    for attempt in attempts:
        tried.append(attempt)
        if attempt.error <= enough:
            break
    return min(tried, key=lambda one: one.error)


def _best(subject: Subject) -> _Checked:
    is_hdf5 = subject.format == "hdf5"
    if is_hdf5 and any(original.index.by_library for original in subject.originals):
        return _nearest(_free(subject), _CLOSE_ENOUGH)
    found = _nearest(_corrected(subject, partial(like_imitation, subject), subject.costs), _CLOSE_ENOUGH)
    others = _varied(subject, found)
    if is_hdf5:
        others = chain(islice(others, _VARIATIONS_OF_HDF5 * subject.streams), _free(subject))
    return _nearest(chain([found], others), _GOOD_ENOUGH)


def _misses(share: Cost) -> str:
    figures = (("reads {:.1%} of the bytes", share.bytes), ("makes {:.1%} of the requests", share.requests))
    return " and ".join(words.format(figure) for words, figure in figures if abs(figure - 1) > TOLERANCE)


def imitate(dataset: Dataset, originals: list[Original], warnings: list[str]) -> Parameters:
    """Return the keys that imitate a dataset, and add to `warnings` where they fall short.

    The dataset's settings read it in order.
    """
    found = _best(Subject(dataset, originals))
    for subject, share in (("The imitation", found.share), ("Shuffled, the imitation", found.shuffled_share)):
        if share and (misses := _misses(share)):
            warnings.append(f"{subject} {misses} that this dataset does.")
    return found.imitation.keys
