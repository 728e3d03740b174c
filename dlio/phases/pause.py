"""How another phase gets a turn between two steps of training."""

from collections.abc import Callable
from typing import NamedTuple


class Pause(NamedTuple):
    """Work that every rank does after a step, off the clock. The readers go on, as a real loader's would."""

    step: int  # counted from 1
    name: str  # of its span in the timeline and the trace. Time in a "checkpoint" also counts against the goodput.
    work: Callable[[], object]
