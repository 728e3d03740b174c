"""Gives the same inputs to a model in each framework and runtime, and compares what comes out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio.compute.executor import Executor, ExecutorOptions, Floats, explained
from dlio.compute.selection import check_devices, load_executor
from dlio.errors import DlioError, UsageError
from dlio.meters.progress import Progress
from dlio.models.metadata import ModelMetadata, metadata_of
from dlio.models.precisions import random_batches
from dlio.models.sources import ModelSource
from dlio.study.images import ImageTransform, labelled, spread
from dlio.workload.keys.real_model import RUNTIMES, RealModelKeys

# Of the largest difference in an output, as a share of the reference's largest value there. In float32,
# most networks differ by 1e-6, and one that normalises over a whole volume by 3e-4.
TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2, "int8": 0.15}
RANDOM_SAMPLES = 4

Document = dict[str, Any]


@dataclass(frozen=True)
class Validation:
    sources: tuple[ModelSource, ...]  # the first is the reference
    frameworks: tuple[str, ...] = ()  # of what is compared with it; or all that can run it
    precision: str | None = None
    device: str = "cpu"
    provider: str | None = None
    input_shape: tuple[int, ...] = ()
    seed: int = 0
    batch_size: int = 4
    samples: int | None = None
    tolerance: float | None = None
    images: Path | None = None
    labels: Path | None = None
    preparation: ImageTransform = field(default_factory=ImageTransform)
    least: dict[int, float] = field(default_factory=dict)  # the accuracy that each top-k must reach


@dataclass
class _Run:
    """A model in one framework, and what it has given so far."""

    options: ExecutorOptions
    stored: str
    executor: Executor | None = None
    fault: str | None = None
    differences: dict[int, float] = field(default_factory=dict)  # the largest, by output
    hits: dict[int, int] = field(default_factory=lambda: {1: 0, 5: 0})

    def __str__(self) -> str:
        return f"{self.options.source.name} in {self.options.framework}"

    def outputs(self, inputs: Floats) -> list[Floats]:
        assert self.executor
        size = self.executor.fixed_batch or self.options.batch_size
        pieces = []
        for start in range(0, len(inputs), size):
            piece = inputs[start : start + size]
            with explained(self.options, "running"):
                outputs = self.executor.outputs(np.resize(piece, (size, *piece.shape[1:])))
            pieces.append([one[: len(piece)] if one.shape[:1] == (size,) else np.atleast_1d(one) for one in outputs])
        return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]

    def compare(self, outputs: list[Floats], expected: list[Floats]) -> None:
        shapes, wanted = ([list(output.shape) for output in side] for side in (outputs, expected))
        if shapes != wanted:
            self.fault = f"its outputs have the shapes {shapes}, and the reference's {wanted}"
        elif not all(np.isfinite(output).all() for output in outputs):
            self.fault = "its output is not finite"
        else:
            for index, (output, right) in enumerate(zip(outputs, expected, strict=True)):
                difference = float(abs(output.astype(np.float64) - right).max(initial=0))
                self.differences[index] = max(self.differences.get(index, 0), difference)

    def score(self, output: Floats, classes: NDArray[np.int64]) -> None:
        if len(output) != len(classes) or sum(size > 1 for size in output.shape[1:]) != 1:
            raise UsageError(
                f"{self} gives {list(output.shape[1:])} for an image, which is not a score for each class."
            )
        scores = output.reshape(len(classes), -1)
        if classes.max() >= scores.shape[1]:
            raise UsageError(f"an image has the class {classes.max()}, and {self} has only 0 to {scores.shape[1] - 1}.")
        best = np.argsort(-scores, axis=1, kind="stable")
        for top in self.hits:
            self.hits[top] += int((best[:, :top] == classes[:, None]).sum())


def _run_of(job: Validation, source: ModelSource, metadata: ModelMetadata, framework: str, *, plain: bool) -> _Run:
    """A `plain` run is on the CPU, in float32 unless the model is quantised."""
    device = "cpu" if plain else job.device if job.device in ("cpu", "npu") or ":" in job.device else f"{job.device}:0"
    own = metadata.precision if metadata.precision in (("int8",) if device == "cpu" else TOLERANCES) else "float32"
    provider = job.provider if framework == "onnxruntime" and not plain else None
    keys = {
        "precision": own if plain else job.precision or own,
        "provider": provider,
        "input_shape": job.input_shape,
        "tensor_cores": not (provider or "cuda").lower().startswith("cuda"),  # off, wherever there is a switch
    }
    batch = metadata.batch or job.batch_size
    return _Run(
        ExecutorOptions(source, framework, RealModelKeys.model_validate(keys), batch, device, seed=job.seed),
        metadata.precision,
    )


def _open(run: _Run, stack: ExitStack) -> _Run:
    options = run.options
    check_devices((options.device,), options.framework)
    if options.keys.precision == "int8" and options.framework not in RUNTIMES:
        raise UsageError("int8 is for the inference runtimes. Name a file from `dlio convert` to compare with.")
    run.executor = load_executor(options)
    stack.callback(run.executor.close)
    if options.keys.input_shape not in ((), run.executor.input_shape):
        raise UsageError(f"{options.source.name} takes only samples of {list(run.executor.input_shape)}.")
    return run


def _reference(job: Validation, stack: ExitStack) -> _Run:
    source = job.sources[0]
    errors = []
    metadata = metadata_of(source)
    for framework in source.frameworks:
        try:
            return _open(_run_of(job, source, metadata, framework, plain=True), stack)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def _candidates(job: Validation, reference: _Run, stack: ExitStack) -> tuple[list[_Run], list[Document]]:
    """Return the runs to compare with the reference, and why others cannot be made."""
    runs: list[_Run] = []
    skipped: list[Document] = []
    for source in job.sources[1:] or job.sources:
        able = (
            (reference.options.framework,)
            if source == job.sources[0] and source.kind == "function"
            else source.frameworks
        )
        frameworks = [framework for framework in able if framework in (job.frameworks or able)]
        if not frameworks:
            raise UsageError(f"{' and '.join(job.frameworks)} cannot run {source.name}. Only {' or '.join(able)} can.")
        try:
            metadata = metadata_of(source)
            fault = None
        except UsageError:
            raise
        except DlioError as error:
            metadata = ModelMetadata()
            fault = str(error)
            frameworks = frameworks[:1]
        tried = len(runs)
        errors = []
        for framework in frameworks:
            run = _run_of(job, source, metadata, framework, plain=False)
            if len(job.sources) == 1 and _same_means(run.options, reference.options):
                tried = -1
                continue
            try:
                runs.append(run if fault else _open(run, stack))
                run.fault = fault and fault.rstrip(".")
            except UsageError as error:
                if job.frameworks or (job.provider and framework == "onnxruntime"):
                    raise
                errors.append(error)
                skipped.append({"model": source.name, "framework": framework, "reason": str(error)})
            except DlioError as error:  # such as a damaged file
                run.fault = str(error).rstrip(".")
                runs.append(run)
        if tried == len(runs):
            raise UsageError(" ".join(dict.fromkeys(map(str, errors))))
    if job.provider and all(run.options.framework != "onnxruntime" for run in runs):
        raise UsageError("--provider is ONNX Runtime's, which runs none of the models that are compared.")
    return runs, skipped


def _same_means(one: ExecutorOptions, other: ExecutorOptions) -> bool:
    means = [
        (options.framework, options.device, options.keys.precision, options.keys.provider) for options in (one, other)
    ]
    return means[0] == means[1]


def _inputs(job: Validation, paths: Sequence[Path], shape: tuple[int, ...], batch: int) -> Iterator[Floats]:
    if paths:
        return job.preparation.batches(paths, shape, batch)
    # Not the samples that a quantised model was calibrated on, which come from the seed itself.
    return random_batches(shape, job.samples or RANDOM_SAMPLES, batch, job.seed + 1)


def _row(job: Validation, run: _Run, reference: _Run, peaks: dict[int, float], labelled_images: int) -> Document:
    options = run.options
    fault = run.fault
    precisions = (precision for one in (run, reference) for precision in (one.stored, one.options.keys.precision))
    tolerance = max(TOLERANCES.get(one, 0) for one in precisions) if job.tolerance is None else job.tolerance
    shares = [difference / (peaks[index] or 1) for index, difference in run.differences.items()]
    difference = None if fault or run is reference else max(shares, default=0)
    accuracy = {
        top: hits / labelled_images if labelled_images and not fault else None for top, hits in run.hits.items()
    }
    if difference is not None and difference > tolerance:
        fault = f"it differs by {difference:.2g}, and {tolerance:g} is allowed"
    for top, least in job.least.items():
        if not fault and (accuracy[top] or 0) < least:
            fault = f"its top-{top} accuracy is {accuracy[top]:.2%}, under {least:.2%}"
    return {
        "model": options.source.name,
        "framework": options.framework,
        "framework_version": run.executor and run.executor.version,
        "device": options.device,
        "precision": options.keys.precision,
        "stored_precision": run.stored,
        "difference": difference,
        "tolerance": None if run is reference else tolerance,
        "top1": accuracy[1],
        "top5": accuracy[5],
        "holds": not fault,
        "fault": fault,
    }


def _images(job: Validation) -> tuple[list[Path], NDArray[np.int64] | None]:
    paths, classes = labelled(job.images, job.labels) if job.images else ([], None)
    if job.least and classes is None:
        raise UsageError("accuracy needs labelled images: --images with a subfolder for each class, or with --labels.")
    places = spread(len(paths), job.samples)
    return [paths[place] for place in places], None if classes is None else np.array(classes)[places]


def validate(job: Validation, progress: Progress) -> Document:
    """Return the findings. The first of `runs` is the reference."""
    paths, classes = _images(job)
    total = len(paths) or job.samples or RANDOM_SAMPLES
    done = 0
    peaks = dict[int, float]()
    with ExitStack() as stack:
        reference = _reference(job, stack)
        others, skipped = _candidates(job, reference, stack)
        if not others and classes is None:
            reasons = "".join(f" {one['reason']}" for one in skipped)
            raise UsageError(
                f"there is nothing to compare {reference} with. Name another model too, or labelled --images.{reasons}"
            )
        assert reference.executor
        shape = reference.executor.input_shape
        for run in others:
            if run.executor and not run.fault and run.executor.input_shape != shape:
                run.fault = f"it takes samples of {list(run.executor.input_shape)}, and the reference {list(shape)}"
        batch = max(run.options.batch_size for run in (reference, *others))
        advance = stack.enter_context(progress.task("Validating", total, "samples"))
        for inputs in _inputs(job, paths, shape, batch):
            expected = reference.outputs(inputs)
            if not expected:
                raise UsageError(f"{reference} gives no tensor to compare.")
            reference.compare(expected, expected)
            if reference.fault:
                for run in others:
                    run.fault = run.fault or "the reference's output is not finite"
                break
            for index, output in enumerate(expected):
                peaks[index] = max(peaks.get(index, 0), float(abs(output).max(initial=0)))
            for run in (run for run in (reference, *others) if not run.fault):
                try:
                    run.compare(outputs := expected if run is reference else run.outputs(inputs), expected)
                except DlioError as error:
                    run.fault = str(error).rstrip(".")
                if classes is not None and not run.fault:
                    run.score(outputs[0], classes[done : done + len(inputs)])
            advance(done := done + len(inputs))
    rows = [_row(job, run, reference, peaks, 0 if classes is None else total) for run in (reference, *others)]
    return {
        "schema": 1,
        "holds": all(row["holds"] for row in rows),
        "input": "images" if paths else "random",
        "samples": total,
        "seed": job.seed,
        "runs": rows,
        "skipped": skipped,
    }
