"""The whole of `capacity.json`."""

from typing import Literal

from dlio.documents import Json, Model, means
from dlio.results.models.run import Bound, Outcome
from dlio.results.models.system import HostKind

# Values of the keys that tuning tries, by their dotted names. None leaves a key unset.
Settings = dict[str, int | None]
CapacityBound = Literal[Bound, "dataset"]


class TrialResult(Model):
    """One short run with some number of accelerators."""

    accelerators: int = means("Over all ranks.")
    long: bool = means("Whether it had the length that confirms an answer.")
    fed: bool = means("Whether it reached `metric.au`.")
    au_percent: float = means("The sustained AU.")
    needed_bytes_per_second: float = means("What the accelerators would read at an AU of 100%.")
    reached_bytes_per_second: float = means("That rate times the AU.")
    bound: Bound | None = means("Its verdict, which is `compute` if it was fed.")
    text: str | None = means("The evidence for that, if it was not fed.")
    samples: int = means("Delivered to steps.")
    steps: int = means("Over all of its epochs.")
    seconds: float = means("How long it took.")
    epochs: int = means("More than one if the dataset is too small for its length.")
    queue_samples: int = means("That the queues of all ranks can hold.")
    fresh: bool = means("Whether it read only data that no trial had read.")
    cached_percent: float | None = means("The share of its bytes that came from memory.")
    from_memory: bool = means("Whether a cache, or holes in sparse files, served half of its data or more.")
    warnings: list[str] = means("What to know before trusting its figures.")
    settings: Settings = means("The keys that tuning changed for it.")


class Tuning(Model):
    """What `--tune` found."""

    settings: Settings | None = means("The least that feed the accelerators, or `null` if none were confirmed.")
    trials: list[TrialResult] = means("Its own trials, in order.")


class CapacityResult(Outcome):
    """What a search found. The answer's fields are `null` if it was cut short."""

    started: str = means("In UTC.")
    ranks: int = means("Processes.")
    hosts: int = means("That they ran on.")
    accelerators: int | None = means("The most that were fed, over all ranks.", default=None)
    confirmed: bool | None = means("Whether a long trial bore that out.", default=None)
    bound: CapacityBound | None = means("What ended the search, or `null` if the trials ran out.", default=None)
    lower_bound: bool | None = means("Whether that was anything but the storage.", default=None)
    text: str | None = means("The evidence, and what to try.", default=None)
    needed_bytes_per_second: float | None = means("Of the trial that the answer rests on.", default=None)
    reached_bytes_per_second: float | None = means("Of the same trial.", default=None)
    trials: list[TrialResult] = means("Those of the search, in order.", factory=list)
    tuning: Tuning | None = means("With `--tune`.", default=None)
    warnings: list[str] = means("What to know before trusting the answer.", factory=list)
    system: list[HostKind] = means("Each kind of host.", factory=list)
    workload: Json = means("The keys, with all that was found filled in.", factory=dict)
