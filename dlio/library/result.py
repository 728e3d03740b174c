"""What the library's calls return."""

from dlio.documents import Json
from dlio.results.models.run import RunResult
from dlio.results.models.stress import StressResult


class Result:
    """What a run, or `stress`, measured."""

    def __init__(self, figures: RunResult | StressResult) -> None:
        self._figures = figures

    def to_dict(self) -> Json:
        """Return what `result.json` holds; from `stress`, the fields that apply."""
        return self._figures.to_json()

    def __repr__(self) -> str:
        train = self._figures.train
        steps = f": {train.samples} samples, AU {train.au_percent}" if train else ""
        return f"<dlio.Result {self._figures.status}{steps}>"
