"""The damaged samples that `reader.on_error=skip` passed over."""

from dataclasses import dataclass, field

MOST_LISTED = 10


@dataclass
class SkippedSamples:
    """How many there were, and what was wrong with the first few, by their ids."""

    count: int = 0
    first: dict[int, str] = field(default_factory=dict)

    def add(self, sample_id: int, reason: str) -> None:
        self.count += 1
        if len(self.first) < MOST_LISTED:
            self.first[sample_id] = reason
