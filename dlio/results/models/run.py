"""The whole of `result.json`."""

from collections.abc import Sequence
from typing import Literal

from dlio.documents import Json, Model, means
from dlio.results.models.checkpoint import Checkpoints
from dlio.results.models.generate import Generate
from dlio.results.models.io import Collective, DatasetSize, Indexing, Io, Mpiio
from dlio.results.models.kv_cache import KvCache
from dlio.results.models.model_load import ModelLoad
from dlio.results.models.real_step import RealStepFigures
from dlio.results.models.replay import Replay
from dlio.results.models.steady import Steady
from dlio.results.models.steps import Train, TrainEpoch
from dlio.results.models.system import HostKind, HostMonitor
from dlio.results.models.timeline import ProfilerOutput, Timeline

SCHEMA = 1

Bound = Literal["compute", "checkpoint", "storage", "client", "sync"]
Status = Literal["ok", "failed", "interrupted"]


class EvaluationEpoch(TrainEpoch):
    """One evaluation."""

    after_epoch: int = means("The epoch of training, counted from 1, that it followed.")


class Evaluation(Train):
    """All evaluations. No other section but `timeline` counts them."""

    epochs: Sequence[EvaluationEpoch] = means("Each evaluation by itself.")
    dataset: DatasetSize = means("The files to evaluate on.")
    index: Indexing = means("The indexing of those files.")
    io: Io = means("The reading of those files.")


class SizeRule(Model):
    """The dataset beside MLPerf Storage's rule for its size."""

    memory_bytes: int = means("The memory of all hosts.")
    least_samples: int = means("The samples that the rule asks for.")
    least_files: int = means("The files that hold so many samples.")
    set_by: Literal["steps", "memory"] = means("Which part of the rule asks for more.")
    too_small: bool = means("Whether the dataset has fewer samples.")
    official: bool = means("Always false: no result is an official MLPerf one.", default=False)


class Rank(Model):
    """One rank's training."""

    rank: int = means("The rank's number.")
    host: str = means("Where it ran.")
    host_cores: int | float = means(
        "The cores that the host's ranks may use: their affinity masks, or their cgroup's quota if that is less."
    )
    samples: int = means("The samples that it took.")
    bytes_read: int | None = means("The bytes that it read.")
    compute_seconds: float | None = means("Its time in steps.")
    late_seconds: float | None = means("The time by which its steps ended late.", default=None)
    stall_seconds: float | None = means("Its wait for data.")
    sync_seconds: float | None = means("Its wait for other ranks.")
    cpu_seconds: float | None = means("Its CPU time during the epochs, with that of a `DataLoader`'s workers.")
    active_seconds: float | None = means("The time in which it was reading or decoding.")
    core_wait_seconds: float | None = means(
        "How long its mean reader, and the thread that schedules them, were ready to run without a core.", default=None
    )
    suspended_seconds: float = means("Stretches of over a second in which the process did not run.", default=0)
    cores_busy_percent: float | None = means(
        "How busy the cores in its affinity mask were, with any process or another guest; or the share of periods in "
        "which its quota ran out, if that is more.",
        default=None,
    )
    peak_rss_bytes: int | None = means("Its peak resident memory, without a `DataLoader`'s workers.")


class Straggler(Model):
    """A rank whose own work took longer than the others' median, by a fifth of the run and by 0.1 s."""

    rank: int = means("The rank's number.")
    host: str = means("Where it ran.")
    cause: Literal["data", "compute", "share"] = means("Slower data, longer steps, or more samples.")
    seconds: float = means("The time by which it was behind.")


class Verdict(Model):
    """What bound the run."""

    bound: Bound | None = means("[What limited the run](verdicts.md#the-verdict).", default=None)
    text: str | None = means("The evidence, and what to try.", default=None)

    def add(self, other: "Verdict") -> None:
        """Take in a further phase's verdict. The first `bound` stands, and the texts are joined."""
        self.bound = self.bound or other.bound
        self.text = " ".join(filter(None, (self.text, other.text))) or None


class Outcome(Model):
    """How a command ended. Each JSON document begins with this."""

    schema: int = means("The version of this format.", default=SCHEMA)
    status: Status = means("How the command ended.", default="ok")
    error: str | None = means("The error's message, or `null` if there was none.", default=None)

    def end_with(self, error: BaseException | None) -> None:
        """Set the status and the message from what the work raised."""
        if isinstance(error, KeyboardInterrupt):
            self.status = "interrupted"
            self.error = "interrupted"
        elif error is not None:
            self.status = "failed"
            self.error = str(error) or type(error).__name__


class RunResult(Outcome):
    """What a run measured. `train`, `io` and `checkpoint` are there even if the run had no use for them.

    Any other section is `null` then, and so are those three if a rank was stuck.
    """

    started: str = means("When the run began, in UTC.")
    workload: Json = means("The [keys](keys.md), with all that was found filled in.")
    random_seed: int | None = means("The seed of the shuffles that are `random`.", default=None)
    ranks: int = means("The number of processes.")
    hosts: int = means("The number of hosts.")
    accelerators: int = means("The number of accelerators that the ranks stood for.")
    generate: Generate | None = means("What `workflow.generate_data` made or reused.", default=None)
    dataset: DatasetSize | None = means("The files to train on.", default=None)
    index: Indexing = means("The indexing of those files.", factory=Indexing)
    train: Train | None = means("The steps of training.", default=None)
    io: Io | None = means("The reading for those steps.", default=None)
    timeline: Timeline | None = means("Throughput and the queue's depth over time.", default=None)
    steady: Steady | None = means("The part in which the rate was steady, with `train.duration`.", default=None)
    model: RealStepFigures | None = means("The figures of a [real step](real-steps.md).", default=None)
    evaluation: Evaluation | None = means("The evaluations, with `workflow.evaluation`.", default=None)
    size_rule: SizeRule | None = means("MLPerf's rule for the dataset's size, with `metric.size_rule`.", default=None)
    collective: Collective | None = means("The groups' reads, with `reader.file_access=collective`.", default=None)
    mpiio: Mpiio | None = means("How MPI-IO read, with `storage.engine=mpiio`.", default=None)
    checkpoint: Checkpoints | None = means("The [checkpoints](checkpoints.md).", default=None)
    model_load: ModelLoad | None = means("The [loading of a model](guides/load-a-model.md).", default=None)
    kv_cache: KvCache | None = means(
        "The requests that a [KV cache](guides/serve-from-a-kv-cache.md) served.", default=None
    )
    replay: Replay | None = means("The [replay](replay.md) of a job's trace.", default=None)
    phases: dict[str, Json] = means("The part of each phase that another package adds, by its name.", factory=dict)
    system: list[HostKind] = means("Each kind of host.", factory=list)
    monitor: list[HostMonitor] | None = means("Each host over time, with `monitor.frequency`.", default=None)
    profile: ProfilerOutput | None = means("What [`workflow.profiling`](profiling.md) left.", default=None)
    per_rank: list[Rank] | None = means("Each rank.", default=None)
    straggler: Straggler | None = means("The rank that the others waited for.", default=None)
    warnings: list[str] = means("What to know before trusting the figures.", factory=list)
    verdict: Verdict = means("What bound the training, or else the inference phases.", factory=Verdict)


class GenerateResult(Outcome):
    """What `dlio generate --json` prints."""

    generate: Generate | None = means("What was made or reused.")
    profile: ProfilerOutput | None = means("What `workflow.profiling` left.", default=None)
    warnings: list[str] = means("Keys that had no effect, and the like.")
