"""`mix.json`."""

from dlio.documents import Json, Model, means
from dlio.results.models.run import Outcome


class MixedFigure(Model):
    """One figure of a tenant, alone and beside the others."""

    key: str = means("Its place in a result, such as `train.samples_per_second`.")
    alone: float = means("Its value with no neighbour.")
    together: float = means("Its value beside all the others.")
    slowdown_percent: float = means("By how much a rate fell, or a time rose, as a share of its value alone.")


class Tenant(Model):
    """One of the workloads."""

    name: str = means("That of its preset or file, with a number if several have it.")
    ranks: int = means("Its processes.")
    slowdown_percent: float | None = means("By how much its throughput fell beside the others.", default=None)
    p99_slowdown_percent: float | None = means("By how much its 99th percentile rose.", default=None)
    overlap_percent: float | None = means("The share of its shared run in which all others were running.", default=None)
    throughputs: list[MixedFigure] = means("Its rates. The first gives `slowdown_percent`.", factory=list)
    p99s: list[MixedFigure] = means("Its 99th percentiles. The first gives `p99_slowdown_percent`.", factory=list)
    alone: Json | None = means("The whole result of its run alone.", default=None)
    together: Json | None = means("The whole result of its run beside the others.", default=None)


class MixResult(Outcome):
    """What `dlio mix` found."""

    started: str = means("When it began, in UTC.")
    duration_seconds: float = means("How long each run was to last.")
    tenants: list[Tenant] = means("The workloads, in the order in which they were named.")
    warnings: list[str] = means("What to know before trusting the figures.", factory=list)
