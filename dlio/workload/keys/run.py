"""The keys that concern a whole run: `workflow`, `output` and `monitor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from dlio.workload.keys import changed
from dlio.workload.keys.inference import INFERENCE_PHASES
from dlio.workload.section import Section, declare
from dlio.workload.values import (
    Folder,
    Interval,
    Port,
)

if TYPE_CHECKING:
    from dlio.workload.schema import Workload


class WorkflowKeys(Section):
    generate_data: bool = declare(
        False, "Generate the dataset first, or reuse a whole one that matches. Inference with no training needs none."
    )
    train: bool = declare(True, "Run the training loop. Beside inference or a replay, the default is false.")
    evaluation: bool = declare(False, "After epochs, take steps on the files in `valid/`.")
    checkpoint: bool = declare(False, "Write checkpoints while training, or alone if `train` is false.")
    model_load: bool = declare(False, "[Load a model](guides/load-a-model.md) on all ranks at once.")
    kv_cache: bool = declare(False, "Serve requests from a [KV cache](guides/serve-from-a-kv-cache.md) on the storage.")
    replay: bool = declare(False, "[Repeat the calls](replay.md) in a real job's trace.")
    profiling: bool = declare(False, "Write a trace and TensorBoard's scalars, and run `profiling.profiler`.")
    debug: bool = declare(False, "Log at the debug level on the command line.")

    def checked(self) -> Self:
        if "train" not in self.given and self.has_inference:
            return self.replaced(train=False)
        return self

    @property
    def makes_dataset(self) -> bool:
        """Whether a run generates the dataset. One that only loads a model or serves requests would never read it."""
        return self.generate_data and (self.train or not self.has_inference)

    @property
    def has_inference(self) -> bool:
        return any(getattr(self, name) for name in INFERENCE_PHASES)


class OutputKeys(Section):
    folder: Folder = declare("output", "Where `result.json` and `summary.json` go.")
    log_file: Folder | None = declare(None, "A file there, to which rank 0 adds its log.")
    live: Folder | None = declare(None, "A CSV file there, or at an absolute path, that gains a row each second.")
    labels: dict[str, str] = declare({}, "Text that marks the run for reports, each set as `output.labels.NAME=VALUE`.")

    @property
    def live_path(self) -> Path | None:
        return Path(self.folder, self.live) if self.live else None


class MonitorKeys(Section):
    frequency: Interval = declare(0.0, "Seconds between samples of CPU, memory, disks, network and GPUs. 0: none.")
    prometheus_port: Port | None = declare(None, "Serve the live figures for Prometheus on this port. 0: any free one.")
    prometheus_address: str | None = declare(
        None,
        "Where that listens. `0.0.0.0` lets every host read them. Unset: `127.0.0.1`.",
        pattern=r"^[A-Za-z0-9_.:%-]{1,253}$",
    )


def following_keys(workload: "Workload") -> list[str]:
    """Return the keys that ask for the totals of all ranks while the run goes on."""
    return changed(workload, "train.duration", "output.live", "monitor.prometheus_port")
