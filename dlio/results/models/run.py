"""The whole of `result.json`."""

from collections.abc import Sequence
from typing import Literal

from dlio.documents import Json, Model, means
from dlio.results.models.checkpoint import Checkpoints
from dlio.results.models.generate import Generate
from dlio.results.models.io import Collective, DatasetSize, Indexing, Io, Mpiio
from dlio.results.models.real_step import RealStep
from dlio.results.models.steps import Epoch, Train
from dlio.results.models.system import HostKind, HostMonitor
from dlio.results.models.timeline import Profile, Timeline

SCHEMA = 1

Bound = Literal["compute", "checkpoint", "storage", "client", "sync"]
Status = Literal["ok", "failed", "interrupted"]


class EvaluationEpoch(Epoch):
    """One evaluation."""

    after_epoch: int = means("The epoch of training, counted from 1, that it followed.")


class Evaluation(Train):
    """All evaluations. No other section but `timeline` counts them."""

    epochs: Sequence[EvaluationEpoch] = means("Each evaluation by itself.")
    dataset: DatasetSize = means("The files to evaluate on.")
    index: Indexing = means("Their indexing.")
    io: Io = means("Their reading.")


class SizeRule(Model):
    """The dataset beside MLPerf Storage's rule for its size."""

    memory_bytes: int = means("Of all hosts.")
    least_samples: int = means("That the rule asks for.")
    least_files: int = means("That hold so many.")
    set_by: Literal["steps", "memory"] = means("Which part of the rule asks for more.")
    too_small: bool = means("Whether the dataset has fewer.")
    official: bool = means("It is always false.", default=False)


class Rank(Model):
    """One rank's training."""

    rank: int = means("Its number.")
    host: str = means("Where it ran.")
    host_cores: int | float = means(
        "That the host's ranks may use: their affinity masks, or their cgroup's quota if that is less."
    )
    samples: int = means("That it took.")
    bytes_read: int | None = means("That it read.")
    compute_seconds: float | None = means("As in `train`.")
    late_seconds: float | None = means("As in `train`.", default=None)
    stall_seconds: float | None = means("As in `train`.")
    sync_seconds: float | None = means("As in `train`.")
    cpu_seconds: float | None = means("During the epochs, with a `DataLoader`'s workers.")
    active_seconds: float | None = means("As in `io`.")
    core_wait_seconds: float | None = means(
        "How long its mean reader, and the thread that schedules them, were ready to run without a core.", default=None
    )
    suspended_seconds: float = means("Stretches of over a second in which the process did not run.", default=0)
    cores_busy_percent: float | None = means(
        "How busy the cores in its mask were, with any process or another guest. If the share of periods in which "
        "its quota ran out is more, it is that.",
        default=None,
    )
    peak_rss_bytes: int = means("Without a `DataLoader`'s workers.")


class Straggler(Model):
    """A rank whose own work took longer than the others' median, by a fifth of the run and by 0.1 s."""

    rank: int = means("Its number.")
    host: str = means("Where it ran.")
    cause: Literal["data", "compute", "share"] = means("Slower data, longer steps, or more samples.")
    seconds: float = means("By which it was behind.")


class Verdict(Model):
    """What bound the run."""

    bound: Bound | None = means("[Whose doing it was](verdicts.md#the-verdict).", default=None)
    text: str | None = means("The evidence, and what to try.", default=None)


class Outcome(Model):
    """How a command ended. Each JSON document begins with this."""

    schema: int = means("The version of this format.", default=SCHEMA)
    status: Status = means("How it ended.", default="ok")
    error: str | None = means("The message, unless it ended well.", default=None)

    def end_with(self, error: BaseException | None) -> None:
        """Set the status and the message from what the work raised."""
        if isinstance(error, KeyboardInterrupt):
            self.status = "interrupted"
            self.error = "interrupted"
        elif error is not None:
            self.status = "failed"
            self.error = str(error) or type(error).__name__


class RunResult(Outcome):
    """What a run measured. A section is `null` if the run had no use for it, or if a rank was stuck."""

    started: str = means("In UTC.")
    workload: Json = means("The [keys](workloads.md), with all that was found filled in.")
    random_seed: int | None = means("Of the shuffles that are `random`.", default=None)
    ranks: int = means("Processes.")
    hosts: int = means("That they ran on.")
    accelerators: int = means("That they stood for.")
    generate: Generate | None = means("With `workflow.generate_data`.", default=None)
    dataset: DatasetSize | None = means("The files to train on.", default=None)
    index: Indexing = means("Their indexing.", factory=Indexing)
    train: Train | None = means("The steps.", default=None)
    io: Io | None = means("The reading.", default=None)
    timeline: Timeline | None = means("Throughput and the queue's depth over time.", default=None)
    model: RealStep | None = means("With a [real step](real-steps.md).", default=None)
    evaluation: Evaluation | None = means("With `workflow.evaluation`.", default=None)
    size_rule: SizeRule | None = means("With `metric.size_rule`.", default=None)
    collective: Collective | None = means("With `reader.file_access=collective`.", default=None)
    mpiio: Mpiio | None = means("With `storage.engine=mpiio`.", default=None)
    checkpoint: Checkpoints | None = means("The [checkpoints](checkpoints.md).", default=None)
    phases: dict[str, Json] = means("The part of each phase that another package adds, by its name.", factory=dict)
    system: list[HostKind] = means("Each kind of host.", factory=list)
    monitor: list[HostMonitor] | None = means("Each host over time, with `monitor.frequency`.", default=None)
    profile: Profile | None = means("With [`workflow.profiling`](profiling.md).", default=None)
    per_rank: list[Rank] | None = means("Each rank.", default=None)
    straggler: Straggler | None = means("The rank that the others waited for.", default=None)
    warnings: list[str] = means("What to know before trusting the figures.", factory=list)
    verdict: Verdict = means("What bound the training.", factory=Verdict)


class GenerateResult(Outcome):
    """What `dlio generate --json` prints."""

    generate: Generate | None = means("What was made or reused.")
    profile: Profile | None = means("With `workflow.profiling`.", default=None)
    warnings: list[str] = means("Keys that had no effect, and the like.")
