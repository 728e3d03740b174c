"""The search and the tuning, on a simulated storage."""

import random

import pytest

from dlio.study.capacity.search import MOST_TRIALS, Trial, search
from dlio.study.capacity.tuning import PREFETCH, THREADS, TRANSFER, tune

TARGET = 0.9


class Storage:
    """`au(per_rank, settings, long)` is the uncapped AU. With `hides`, a fed trial does not tell the limit."""

    def __init__(self, au, *, hides=False):
        self.au = au
        self.hides = hides
        self.trials = []

    def __call__(self, per_rank, settings, *, long):
        uncapped = self.au(per_rank, settings, long)
        au = min(uncapped, 1)
        self.trials.append(
            Trial(per_rank, long, au >= TARGET, au, per_rank * (au if self.hides else uncapped) / TARGET)
        )
        return self.trials[-1]

    def search(self, first=1, most=1024):
        fed, unfed = search(self, first, most)
        assert len(self.trials) <= MOST_TRIALS
        assert all(1 <= trial.per_rank <= most for trial in self.trials)
        return fed, unfed


def link(accelerators):
    return lambda per_rank, *_: (accelerators + 0.5) * TARGET / per_rank


@pytest.mark.parametrize(("hides", "most_trials"), [(False, 4), (True, 10)])
@pytest.mark.parametrize("first", [1, 50])
def test_a_link_s_limit_is_found_exactly_and_confirmed(first, hides, most_trials):
    for known in range(1, 1024):
        storage = Storage(link(known), hides=hides)
        fed, unfed = storage.search(first)
        assert (fed.per_rank, fed.long, unfed.per_rank) == (known, True, known + 1)
        assert len(storage.trials) <= most_trials + (first > 1)


def test_the_ends():
    fed, unfed = Storage(lambda *_: 1, hides=True).search(most=700)
    assert (fed.per_rank, fed.long, unfed) == (700, True, None)
    for first in (1, 64):
        fed, unfed = Storage(lambda *_: 0.5).search(first)
        assert (fed, unfed.per_rank, unfed.long) == (None, 1, True)


def test_a_burst_that_long_trials_outlast_lowers_the_answer():
    fed, unfed = Storage(lambda per_rank, _, long: link(13 if long else 40)(per_rank)).search()
    assert (fed.per_rank, fed.long, unfed.per_rank, unfed.long) == (13, True, 14, True)


@pytest.mark.parametrize("spoilt", range(3))
def test_one_hiccup_does_not_lower_the_answer(spoilt):
    storage = Storage(lambda per_rank, *_: 0.2 if len(storage.trials) == spoilt else link(20)(per_rank), hides=True)
    fed, _ = storage.search()
    assert (fed.per_rank, fed.long) == (20, True)


def test_a_slow_spell_during_the_short_trials_does_not_lower_the_answer():
    storage = Storage(lambda per_rank, *_: link(1 if len(storage.trials) < 2 else 6)(per_rank))
    fed, unfed = storage.search()
    assert (fed.per_rank, fed.long, unfed.per_rank, unfed.long) == (6, True, 7, True)


@pytest.mark.parametrize("power", [0.3, 3])
def test_a_storage_that_does_not_follow_the_estimates(power):
    for known in range(1, 40):
        fed, _ = Storage(lambda per_rank, *_, known=known: TARGET * ((known + 0.5) / per_rank) ** power).search()
        assert (fed.long, 0.85 * known <= fed.per_rank <= known) == (True, True)


def test_under_noise_the_answer_is_near_and_was_fed_in_a_long_trial():
    for seed in range(300):
        draw = random.Random(seed)
        fed, unfed = Storage(
            lambda per_rank, _, long, draw=draw: link(50)(per_rank) * draw.gauss(1, 0.02 if long else 0.05)
        ).search()
        assert (fed.long, fed.fed, unfed.fed, fed.per_rank < unfed.per_rank) == (True, True, False, True)
        assert 38 <= fed.per_rank <= 54


def needs(threads, transfer=0, prefetch=0, prefetch_when_long=0):
    def au(_, settings, long):
        enough = (settings[TRANSFER] or transfer) >= transfer
        enough &= max(settings[PREFETCH], 2 * settings[THREADS]) >= max(prefetch, prefetch_when_long * long)
        return min(settings[THREADS] / (threads - 0.01) * TARGET, 1 if enough else 0.5)

    return au


@pytest.mark.parametrize(
    ("own_threads", "au", "expected"),
    [
        (16, needs(3, 200_000, 10), (3, 256 << 10, 12)),
        (16, needs(1), (1, 64 << 10, 2)),
        (16, needs(16, 1 << 30), (16, None, 2)),
        (16, needs(3, prefetch_when_long=20), (3, 64 << 10, 32)),
        (1, needs(11), (11, 64 << 10, 2)),
        (1, lambda *_: 0.5, None),
    ],
)
def test_tuning_finds_the_least_that_holds_in_a_long_trial(own_threads, au, expected):
    storage = Storage(au)
    own = {THREADS: own_threads, TRANSFER: None, PREFETCH: 2}
    found = tune(storage, storage(4, own, long=True), own)
    assert found == (expected and dict(zip(own, expected, strict=True)))
    assert {trial.per_rank for trial in storage.trials} == {4}
