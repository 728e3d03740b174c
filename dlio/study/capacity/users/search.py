"""Which number of users to try next."""

import math
from enum import Enum, auto
from typing import NamedTuple, Protocol

_PRECISION = 1.04  # The search ends once the counts that kept and missed the target are within this factor.
_STEPS_DOWN = (0.96, 0.93, 0.9, 0.8)  # After each long trial that misses, the next has this share of its users.


class TrialOutcome(Enum):
    EASILY_MET = auto()  # Loading took little of the time that the target leaves for it.
    MET = auto()
    MISSED = auto()
    HOPELESS = auto()  # It missed for a reason that fewer users would not remove.
    IMPOSSIBLE = auto()  # The trial could not be run with so many.


_KEPT = (TrialOutcome.EASILY_MET, TrialOutcome.MET)


class Attempt(Protocol):
    def __call__(self, users: int, *, long: bool) -> TrialOutcome:
        """Run a trial."""


class Answer(NamedTuple):
    users: int  # the most that kept the target
    confirmed: bool
    too_many: int | None  # the fewest that did not, if any were found


def _bracket(attempt: Attempt, first: int, most: int) -> tuple[int, int | None]:
    """Return the most users that kept the target in a short trial, or 0, and the fewest that did not."""
    low = 0
    high = None
    users = min(first, most)
    while True:
        outcome = attempt(users, long=False)
        if outcome in _KEPT:
            low = users
        else:
            high = users
        if high is None:
            if low == most:
                return low, None
            users = min(most, low * (4 if outcome is TrialOutcome.EASILY_MET else 2))
        elif high <= max(low + 1, low * _PRECISION) or (outcome is TrialOutcome.HOPELESS and not low):
            return low, high
        else:
            users = min(max(round(math.sqrt(low * high)) if low else high // 3, low + 1), high - 1)


def _climb(attempt: Attempt, users: int, too_many: int, most: int) -> Answer:
    """Go on upwards from a confirmed count until a long trial misses, since one burst may have spoilt a short one."""
    step = _PRECISION
    while attempt(too_many, long=True) in _KEPT:
        users = too_many
        if users == most:
            return Answer(users, True, None)
        too_many = min(most, math.ceil(users * step))
        step *= _PRECISION
    return Answer(users, True, too_many)


def search(attempt: Attempt, first: int, most: int) -> Answer:
    """Double and then bisect with short trials. Then confirm, since a queue may grow for longer than they last."""
    users, too_many = _bracket(attempt, first, most)
    for misses, share in enumerate(_STEPS_DOWN):
        if not users:
            break
        outcome = attempt(users, long=True)
        if outcome is TrialOutcome.IMPOSSIBLE:
            return Answer(users, False, too_many)
        if outcome in _KEPT:
            return _climb(attempt, users, too_many, most) if too_many and not misses else Answer(users, True, too_many)
        too_many = users
        users = int(users * share)
    return Answer(users, False, too_many)
