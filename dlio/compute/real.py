"""A step that runs a real network."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from dlio.compute.executor import Runtime, Trainer, explained, explanation
from dlio.compute.options import ExecutorOptions
from dlio.compute.profiler import StepProfiler
from dlio.compute.selection import open_executor
from dlio.compute.staging import Staged, StagedEpoch, SyntheticEpoch, fill
from dlio.errors import DlioError, UsageError
from dlio.meters.model import ModelStats, fingerprint
from dlio.pipeline.batch import Batch
from dlio.pipeline.frameworks.epoch import FrameworkBatch
from dlio.pipeline.source import BatchSource
from dlio.workload.loader_settings import LoaderSettings


def _ignore(_seconds: float) -> None:
    """A short batch's time is no latency of the network at its batch size."""


class ModelSession:
    """A rank's network, for all of a run. Every rank makes one."""

    def __init__(self, options: ExecutorOptions) -> None:
        self.options = options
        executor = open_executor(options)
        self.executor = executor
        threads = options.threads if executor.took_threads else None
        self.stats = ModelStats(
            executor.parameters,
            executor.input_shape,
            executor.version,
            options.device,
            executor.device_name,
            threads,
            executor.build,
            executor.python,
            executor.knows_precision,
        )
        self.sample_bytes = math.prod(executor.input_shape)
        self.synthetic = cache(self.random_batch)

    def random_batch(self, samples: int) -> Any:
        """Return a batch of this rank's own random bytes, which stays on the device."""
        random = np.random.default_rng((self.options.seed, self.options.cluster.rank))
        with explained(self.options, "making a batch for"):
            return self.executor.stage(random.integers(0, 256, (samples, self.sample_bytes), np.uint8))

    def step_for(self, settings: LoaderSettings) -> "RealStep":
        return RealStep(self, settings)

    def finish(self) -> None:
        if self.options.trains and isinstance(self.executor, Trainer):
            self.stats.weights_crc = fingerprint(self.executor.weights())

    def close(self) -> None:
        self.synthetic.cache_clear()
        self.executor.close()


class RealStep:
    """The step of training, of inference or of an evaluation. Every rank makes one, which warms it up."""

    def __init__(self, model: ModelSession, settings: LoaderSettings) -> None:
        self._model = model
        self._settings = settings
        self._batch = settings.reader.batch_size
        executor = model.executor
        options = model.options
        evaluates = settings.dataset.role == "valid"
        self._trainer = executor if isinstance(executor, Trainer) and options.trains and not evaluates else None
        self._runtime = executor if isinstance(executor, Runtime) and options.keys.requests else None
        self.reduces = self._trainer is not None and options.cluster.size > 1  # Every rank then takes every step.
        if (executor.fixed_batch or self._batch) < self._batch:
            raise UsageError(f"{options.source.name} takes batches of {executor.fixed_batch} at most.")
        if not self._trainer:
            with explained(options, "loading"):
                executor.prepare(self._batch)
        self._stats = model.stats.blank()
        self._sizes_seen = {0}
        count = max(settings.train.warmup_steps, bool(settings.train.warmup_steps) * (options.keys.requests or 0))
        for number in range(count):
            options.cluster.sync()
            self([Staged(model.synthetic(self._batch), self._batch, number == count - 1)])
        self._stats = model.stats.blank() if evaluates else model.stats

    def _warm_up_for(self, samples: int) -> None:
        """A GPU's libraries try out kernels for each new size of batch, which takes as long as hundreds of steps."""
        model = self._model
        if samples in self._sizes_seen or model.options.device == "cpu" or not self._settings.train.warmup_steps:
            return
        self._sizes_seen.add(samples)
        with explained(model.options, "running"):
            (self._trainer.rehearse if self._trainer else model.executor.infer)(model.random_batch(samples))

    def staged(self, epoch: BatchSource) -> StagedEpoch:
        """Return the epoch whose batches this step takes."""
        model = self._model
        settings = self._settings
        self._warm_up_for(epoch.samples % self._batch)
        if settings.reader.data_loader == "synthetic":
            model.synthetic(self._batch)  # off the clock
            return SyntheticEpoch(epoch, model.synthetic)
        with explained(model.options, "making a batch for"):
            buffer = model.executor.host_buffer(self._batch, model.sample_bytes)

        def stage(batch: Batch | FrameworkBatch) -> Any:
            fill(rows := buffer[: batch._count], batch)
            with explained(model.options, "making a batch for"):
                return model.executor.stage(rows)

        return StagedEpoch(epoch, stage, ahead=settings.train.overlap)

    def profiler(self, folder: Path, steps: int, warnings: list[str]) -> StepProfiler | None:
        """Return this step under its framework's own profiler, or add to `warnings` that there is none."""
        options = self._model.options
        if self._model.executor.has_profiler:
            return StepProfiler(self, self._model.executor, options, folder, steps)
        warnings.append(f"TensorBoard gets only scalars: dlio runs no profiler of {options.framework}'s.")
        return None

    def __call__(self, batches: Sequence[Any]) -> float:
        stats = self._stats
        options = self._model.options
        try:
            if not batches:  # the other ranks need this one's gradients, which are then zeros
                assert self._trainer
                self._trainer.train(self._model.synthetic(self._batch), 0)
                return 0
            (batch,) = batches
            note = stats.latencies.append if batch.samples == self._batch else _ignore
            start = perf_counter()
            if self._runtime:
                self._runtime.submit(batch.tensors, note)
                if batch.last:
                    self._runtime.drain()
            elif self._trainer:
                stats.note_loss(self._trainer.train(batch.tensors))
            else:
                self._model.executor.infer(batch.tensors)
            seconds = perf_counter() - start
        except DlioError:
            raise
        except Exception as error:
            options.cluster.check()  # if another rank failed first, that is the cause
            raise explanation(options, "running", error) from error
        if not self._runtime:
            note(seconds)
        return seconds
