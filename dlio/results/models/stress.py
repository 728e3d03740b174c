"""What `dlio.stress` returns."""

from dlio.documents import Model, means
from dlio.results.models.io import Io
from dlio.results.models.run import Outcome, Verdict
from dlio.results.models.steps import Outage, Spread, Times


class StressSteps(Times):
    """The steps that anyone's loader fed."""

    samples: int | None = means("The samples that reached a step, or `null` where a batch does not tell.")
    sample_bytes: int | None = means("Their size, or `null` where a batch does not tell.")
    last_stall_seconds: float = means(
        "The wait for the loader to end, after the last step. It is no part of `seconds`."
    )
    step_stall_seconds: Spread = means("The wait for each batch but the first.")
    outages: list[Outage] = means("Long waits that stand out among the steps.", factory=list)


class LoaderUsage(Model):
    """What this process and all its descendants used."""

    cpu_seconds: float = means("Their CPU time, without the step's own.")
    workers: int = means("Descendants that were seen at work.")
    peak_memory_bytes: int | None = means(
        "Their proportional set size, so that shared pages count once, without mapped files. It is sampled up to 20 "
        "times a second with workers, and 1,000 times without."
    )
    memory_growth_bytes: int | None = means(
        "The change in that size from the first batch to the last step, or `null` if it was not sampled twice."
    )


class StressResult(Outcome):
    """What can be told of a loader from outside it."""

    started: str = means("When the call began, in UTC.")
    workload: None = means("Always `null`.", default=None)
    ranks: int = means("Always 1.", default=1)
    hosts: int = means("Always 1.", default=1)
    accelerators: int = means("Always 1.", default=1)
    train: StressSteps = means("The steps.")
    io: Io = means("Its fields are `null`, since another loader's requests cannot be seen.", factory=Io)
    loader: LoaderUsage = means("What the loader cost.")
    verdict: Verdict = means("What bound the steps.")
    warnings: list[str] = means("What to know before trusting the figures.")
