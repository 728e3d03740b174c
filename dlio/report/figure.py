"""A measured quantity, as lists and comparisons show it."""

from typing import NamedTuple

from dlio.report.record import RunRecord


class Figure(NamedTuple):
    """A measured quantity of a run, with the title and the unit that it is shown in."""

    key: str
    title: str
    unit: str = ""
    scale: float = 1  # from the stored unit to that one
    lower_is_better: bool = False

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    def of(self, record: RunRecord) -> float | None:
        return record.figures[self.key] * self.scale if self.key in record.figures else None
