"""The step: what an accelerator would do with a batch."""

from collections.abc import Sequence
from typing import Any, Protocol


class Step(Protocol):
    """An emulated step, from `emulated.py`, or a real one, from `real.py`."""

    def __call__(self, batches: Sequence[Any], /) -> float:
        """Take one step, with a batch for each accelerator that has one, and return the seconds that it computed."""
