"""The whole workload, made of the sections in `keys/`. `make docs` lists its keys in docs/keys.md."""

from collections.abc import Iterator
from typing import Annotated, Any

from dlio.workload.keys.checkpoint import CheckpointKeys, ModelKeys
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.keys.kv_cache import KvCacheKeys
from dlio.workload.keys.model_load import ModelLoadKeys
from dlio.workload.keys.profiling import ProfilingKeys
from dlio.workload.keys.reader import ReaderKeys
from dlio.workload.keys.real_model import Framework
from dlio.workload.keys.replay import ReplayKeys
from dlio.workload.keys.run import MonitorKeys, OutputKeys, WorkflowKeys
from dlio.workload.keys.storage import StorageKeys
from dlio.workload.keys.train import EvaluationKeys, MetricKeys, TrainKeys
from dlio.workload.loader_settings import LoaderSettings
from dlio.workload.section import Key, Section, declare, internal
from dlio.workload.values import (
    Word,
)


class Workload(Section):
    """What to generate, read and emulate. It is frozen; make one with `load_workload`."""

    workflow: WorkflowKeys = WorkflowKeys()
    dataset: DatasetKeys = DatasetKeys()
    reader: ReaderKeys = ReaderKeys()
    storage: StorageKeys = StorageKeys()
    train: TrainKeys = TrainKeys()
    evaluation: EvaluationKeys = EvaluationKeys()
    checkpoint: CheckpointKeys = CheckpointKeys()
    model_load: ModelLoadKeys = ModelLoadKeys()
    kv_cache: KvCacheKeys = KvCacheKeys()
    replay: ReplayKeys = ReplayKeys()
    metric: MetricKeys = MetricKeys()
    output: OutputKeys = OutputKeys()
    profiling: ProfilingKeys = ProfilingKeys()
    monitor: MonitorKeys = MonitorKeys()
    model: ModelKeys = ModelKeys()
    phases: dict[str, dict[str, Any]] = declare({}, "The keys of phases that other packages add, as `phases.NAME.KEY`.")
    framework: Annotated[Framework, Word] | None = declare(
        None, "What runs a real step. Unset: the model's own, or `pytorch`. With an emulated step, a label."
    )
    # Not a user's key. It holds what the translation of another tool's keys has to say.
    dialect_warnings: tuple[str, ...] = internal(())

    @property
    def loader_settings(self) -> LoaderSettings:
        """The sections that the reading of a dataset depends on."""
        return LoaderSettings().replaced(
            dataset=self.dataset, reader=self.reader, storage=self.storage, train=self.train
        )


def declared_keys(section: type[Section] = Workload, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield each dotted key with its declaration."""
    for name, field in section.declared.items():
        if isinstance(field.default, Section):
            yield from declared_keys(type(field.default), f"{prefix}{name}.")
        elif not field.is_internal:
            yield f"{prefix}{name}", field
