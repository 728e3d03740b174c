"""What `dlio imitate --json` prints."""

from typing import Literal, NamedTuple

from dlio.documents import Json, Model, means

Source = Literal["measured", "inferred", "not in this kind of trace", "chosen"]
GIVEN = "on the command line"  # the reason for a value that the user chose


class Value(NamedTuple):
    """A key's value, where it comes from, and a few words on how."""

    value: object
    source: Source
    reason: str


Values = dict[str, Value]  # by dotted key


def measured(value: object, reason: str) -> Value:
    return Value(value, "measured", reason)


def inferred(value: object, reason: str) -> Value:
    return Value(value, "inferred", reason)


def unknown(value: object, reason: str) -> Value:
    return Value(value, "not in this kind of trace", reason)


def rounded(number: float) -> float:
    return float(f"{number:.4g}")


class Figures(Model):
    """How a job, or its imitation, read the dataset. Evaluations are included."""

    bytes_read: int = means("Over all ranks.")
    opens: int | None = means("How often a file was opened.")
    requests: int = means("The read requests.")
    median_request_bytes: int | None = means("The median of those that moved bytes.")
    bulk_request_bytes: int | None = means("Half of the bytes came in requests of at least this size.")
    sequential_percent: float | None = means("The share of a rank's requests that began where the one before ended.")
    requests_in_flight: float | None = means("The mean for a rank, over the time in which there was any.")
    au_percent: float | None = means("Accelerator utilisation, without checkpoints and each epoch's first step.")


class Observed(Figures):
    """What the trace shows."""

    trace: str = means("What wrote it: `dlio`, `dftracer`, `darshan` or `strace`.")
    is_cut: bool = means("Whether the job went on after the trace's end.")
    ranks: int = means("The ranks that read the dataset.")
    files: int = means("The dataset's files that they read.")
    evaluation_files: int = means("Those of them that only evaluations read.")
    steps: int | None = means("The training steps of one rank.")
    checkpoints: int = means("The checkpoints that were written.")
    checkpoint_bytes: int = means("Their size in all.")


class Provenance(Model):
    source: Source = means("Where a key's value comes from.")
    reason: str = means("How.")


class Check(Model):
    """A run of the imitation beside the trace."""

    job: Figures = means("The trace's figures. With `--scale`, its counts shrink as the dataset did.")
    imitation: Figures = means("The run's.")
    misses: list[str] = means("The figures that are too far apart: bytes or opens by 5%, the median request by half.")


class Imitation(Model):
    schema: int = means("The version of this format.", default=1)
    workload: Json = means("The keys of the workload, by section.")
    sources: dict[str, Provenance] = means("Where each comes from, by its dotted name.")
    observed: Observed = means("What the trace shows.")
    scale: float = means("The imitation's dataset, as a share of the job's.")
    check: Check | None = means("With `--check`.", default=None)
    output: str | None = means("The file that the workload was written to.", default=None)
    warnings: list[str] = means("What to know before trusting the imitation.")
