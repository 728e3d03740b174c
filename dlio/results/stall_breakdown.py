"""What kept the accelerators from computing, in the seconds that a long run would lose over the same steps."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class StallBreakdown(NamedTuple):
    compute_seconds: float
    step_seconds: float  # all the time of the steps, with their waits
    late_seconds: float
    rank_seconds: float  # waiting for other ranks that were not themselves waiting for data
    checkpoint_seconds: float

    @classmethod
    def of(cls, result: Mapping[str, Any]) -> "StallBreakdown":
        train = result["train"]
        if train["sustained_au_percent"]:
            step_seconds = 100 * train["compute_seconds"] / train["sustained_au_percent"]
        else:
            step_seconds = train["seconds"] + train["off_clock_loading_seconds"]
        checkpoint_seconds = train["checkpoint_seconds"]
        if asynchronous := result["checkpoint"]["asynchronous"]:
            # In a long run, the steps up to the next checkpoint would go on beside the last write.
            interval = train["seconds"] / result["checkpoint"]["count"]
            checkpoint_seconds -= min(asynchronous["drain_seconds"] or 0, interval)
        for_ranks = max(0, train["stall_seconds"] + train["sync_seconds"] - train["longest_stall_seconds"])
        return cls(train["compute_seconds"], step_seconds, train["late_seconds"], for_ranks, checkpoint_seconds)

    @property
    def in_steps_seconds(self) -> float:
        """All that is lost, but for checkpoints."""
        return self.step_seconds - self.compute_seconds

    @property
    def data_seconds(self) -> float:
        return max(0, self.in_steps_seconds - self.late_seconds - self.rank_seconds)
