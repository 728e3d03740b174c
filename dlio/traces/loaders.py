"""Tells a job's training from its evaluations, by what it took from each loader."""

from collections.abc import Sequence
from typing import NamedTuple

_LIKE_COUNTS = 0.8  # A loader that is made anew for each epoch may batch its samples a little differently.
_LIKE_STEPS = 1.5  # An evaluation's step has no backward pass, and so is quicker by more than this factor.
_JITTER_NS = 1_000_000


class LoaderUse(NamedTuple):
    number: int  # within its process
    steps: int  # of its longest pass
    batch_size: int  # the largest, or UNKNOWN
    step_ns: float  # the median
    total_ns: int  # of all its passes

    def is_like(self, other: "LoaderUse") -> bool:
        quicker, slower = sorted((self.step_ns, other.step_ns))
        counts = ((self.steps, other.steps), (abs(self.batch_size), abs(other.batch_size)))
        has_like_counts = all(min(pair) >= _LIKE_COUNTS * max(pair) for pair in counts)
        return has_like_counts and slower <= _LIKE_STEPS * quicker + _JITTER_NS


def are_training(trace_kind: str, loaders: Sequence[LoaderUse]) -> list[bool]:
    """Training is on the loaders, all alike, that the job spent the most time on."""
    if trace_kind == "dftracer":  # Its spans name the training, which is given the lowest number.
        return [use.number == min(other.number for other in loaders) for use in loaders]
    kinds: list[list[LoaderUse]] = []
    for use in loaders:
        kind = next((kind for kind in kinds if use.is_like(kind[-1])), None)
        if kind:
            kind.append(use)
        else:
            kinds.append([use])
    training = set(max(kinds, key=lambda kind: sum(use.total_ns for use in kind)))
    return [use in training for use in loaders]
