"""What a phase supplies in order to be shown."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, Generic, Literal, TypeVar

from dlio.documents import Json
from dlio.report.figure import Figure

Part = TypeVar("Part")
Planned = TypeVar("Planned")
Row = tuple[str, str]
Mood = Literal["good", "poor", "plain"]


class PhaseView(ABC, Generic[Part, Planned]):
    """Shows a `Part` of a result, and the `Planned` part of a plan. Keys are dotted, from the top of the result."""

    name: ClassVar[str]  # of the part, in both documents
    title: ClassVar[str]  # of its section of a page
    figures: ClassVar[tuple[Figure, ...]]  # Lists of runs show these. The first also ends a sweep's line.
    more_figures: ClassVar[tuple[Figure, ...]] = ()  # A comparison shows these too.
    deciding: ClassVar[tuple[str, ...]]  # The figures by which a comparison calls one side slower.
    tiles: ClassVar[Mapping[str, tuple[str, Callable[[float], str]]]]  # A caption and a format, by key.
    latencies: ClassVar[Mapping[str, str]] = {}  # The key of a `Spread`, by its caption.

    @abstractmethod
    def plan_rows(self, planned: Planned) -> Iterable[Row]:
        """Return the rows that `dlio plan` prints."""

    @abstractmethod
    def summary_rows(self, part: Part) -> Iterable[Row]:
        """Return the rows that `dlio run` prints before the verdict."""

    @abstractmethod
    def headline(self, part: Part) -> tuple[Mood, str]:
        """Return what a page says above the verdict's text, where nothing was trained."""

    @abstractmethod
    def charts(self, part: Part) -> Iterable[Json]:
        """Return the charts of its section, made with `report/plotting.py`."""

    def rate_series(self, part: Part) -> dict[str, list[float | None]]:
        """Return a figure's value in each of several like rounds, from which a comparison can estimate noise."""
        return {}
