"""The part of a timed run in which the rate no longer changed."""

from dlio.documents import Model, means
from dlio.results.models.steps import Spread


class Steady(Model):
    """The figures from `start_seconds` to the end, without evaluations and without the checkpoints of a training."""

    reached: bool = means(
        "Whether [the rate became steady](long-runs.md#the-steady-part). If not, the figures are the last quarter's."
    )
    start_seconds: float = means("When that part began, counted from the start of the measured work.")
    seconds: float = means("Its time on the clock, which the rates are taken over.")
    variation_percent: float = means("The most by which the rate in a quarter of it differs from its mean.")
    samples_per_second: float | None = means("The throughput of training.")
    requests_per_second: float | None = means("The requests that the KV cache served.")
    bytes_per_second: float | None = means("The bytes read and written.")
    opens_per_second: float | None = means("The files opened.")
    metadata_calls_per_second: float | None = means("The other metadata calls.")
    compute_percent: float | None = means("The share of the time in which the accelerators of a training computed.")
    read_seconds: Spread = means("The time of one read request.")
    write_seconds: Spread = means("The time of one write request.")
    first_token_seconds: Spread = means("The time to a request's first token.")
