"""What `dlio plan --json` prints."""

from typing import Literal

from dlio.documents import Json, Model, means
from dlio.phases.checkpoint.planning import PlannedCheckpoints
from dlio.results.models.kv_cache import PlannedKvCache
from dlio.results.models.replay import RecordedJob
from dlio.results.models.run import SizeRule


class PlannedDataset(Model):
    """The files that a run would read."""

    found_from: Literal["keys", "files"] = means("Whether the keys describe them, or their indexes were read.")
    files: int = means("How many there are.")
    samples: int = means("In all of them.")
    sample_bytes: int = means("Of the samples alone.")
    bytes: int = means("That the files take.")


class PlannedSteps(Model):
    """The steps of all epochs."""

    epochs: int = means("How many there are.")
    steps_per_epoch: int = means("Of the rank with the most.")
    steps: int = means("Their product.")
    samples: int = means("That all ranks take.")
    samples_dropped: int = means("Left out by `reader.drop_last` or `train.total_training_steps`.")
    compute_seconds: float | None = means("In steps, or `null` for a real step.")


class PlannedIo(Model):
    """The reading during the epochs."""

    bytes_read: int = means("The least that the run needs.")
    bytes_per_second_needed: float | None = means("To keep the accelerators busy.")


class PlannedEvaluation(PlannedSteps):
    """All evaluations."""

    dataset: PlannedDataset = means("The files to evaluate on.")
    io: PlannedIo = means("Their reading.")


class PlannedMemory(Model):
    """An estimate of what one rank holds."""

    batch_bytes: int = means("The batches that a step is using.")
    queue_bytes: int = means("Batches that are queued or being read.")
    shuffle_bytes: int = means("The shuffle buffer.")
    collective_bytes: int = means("What a rank holds for the others while it reads for its group.")
    kept_bytes: int = means("The samples that `reader.read_type=memory` keeps.")
    bytes_per_rank: int = means("Their sum.")


class PlannedLoad(Model):
    """One load of a model by all ranks."""

    folder: str = means("Where the model is.")
    pattern: str = means("The `model_load.pattern`.")
    files: int = means("The model's safetensors files.")
    tensors: int = means("The tensors in them.")
    model_bytes: int = means("The size of those tensors.")
    bytes_written: int = means("To generate the model first, or 0 if it is there.")
    ranks: int = means("That load it.")
    weight_bytes: int = means("The size of the slices that the ranks need.")
    bytes_read: int = means("The least that their requests bring.")
    largest_rank_bytes: int = means("The most that one rank needs, which a GPU would have to hold.")
    largest_rank_ranges: int = means("The ranges of bytes in that rank's slices.")
    memory_bytes: int = means("The buffers of one rank, in host memory.")


class PlannedReplay(Model):
    """The replay of a trace."""

    job: RecordedJob = means("What the trace holds.")
    folder: str = means("In which the replay makes its own.")
    space_bytes: int = means("The most that the files take there.")
    memory_bytes: int = means("The buffers of the rank with the most.")


class RunPlan(Model):
    """A run's bytes, steps and memory. The dataset's sections are `null` if the run has no dataset."""

    schema: int = means("The version of this format.", default=1)
    ranks: int = means("Processes.")
    hosts: int = means("That they would run on.")
    accelerators: int = means("That they would stand for.")
    dataset: PlannedDataset | None = means("The files to train on.", default=None)
    train: PlannedSteps | None = means("The steps.", default=None)
    io: PlannedIo | None = means("The reading.", default=None)
    evaluation: PlannedEvaluation | None = means("If the run evaluates, or generates the files for it.", default=None)
    memory: PlannedMemory | None = means("Of the rank with the most samples.", default=None)
    size_rule: SizeRule | None = means("With `metric.size_rule`.", default=None)
    checkpoint: PlannedCheckpoints = means("The checkpoints.", factory=PlannedCheckpoints)
    model_load: PlannedLoad | None = means("With `workflow.model_load`.", default=None)
    kv_cache: PlannedKvCache | None = means("With `workflow.kv_cache`.", default=None)
    replay: PlannedReplay | None = means("With `workflow.replay`.", default=None)
    workload: Json = means("The keys, with all that was found filled in.", factory=dict)
    warnings: list[str] = means("What a run would refuse, or warn of.", factory=list)
    command: str | None = means("The line that does what was planned, without secrets.", default=None)
