"""Gives the same inputs to a model in each framework and runtime, and compares what comes out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dlio.compute.executor import Executor, Floats, explained
from dlio.compute.options import ExecutorOptions
from dlio.compute.selection import check_devices, check_support, load_executor
from dlio.documents import Model, means
from dlio.errors import DlioError, UsageError
from dlio.meters.progress import Progress
from dlio.models.metadata import ModelMetadata, metadata_of
from dlio.models.precisions import random_batches
from dlio.models.sources import ModelSource
from dlio.study.images import ImageTransform, evenly_spaced, labelled_images
from dlio.workload.keys.real_model import RUNTIMES, WORKER_FRAMEWORKS, RealModelKeys

# A tolerance bounds the largest difference in an output, as a share of the reference's largest value there.
# In float32, most networks differ by 1e-6, and one that normalises over a whole volume by 3e-4.
TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2, "int8": 0.15}
RANDOM_SAMPLES = 4


class RunFinding(Model):
    """How one model did in one framework."""

    model: str = means("As it was named.")
    framework: str = means("That ran it.")
    framework_version: str | None = means("`null` if the model did not load.")
    python: str | None = means("The worker's, if one ran it.", default=None)
    device: str = means("Where it ran.")
    precision: str = means("That it ran in.")
    stored_precision: str = means("That its file holds.")
    difference: float | None = means("The largest in any output, as a share of the reference's largest value there.")
    tolerance: float | None = means("The difference that is allowed.")
    top1: float | None = means("The share of labelled images whose class it ranked first.")
    top5: float | None = means("The same, among the first five.")
    holds: bool = means("Whether it passed every check.")
    fault: str | None = means("Why it did not.")


class SkippedRun(Model):
    """A framework that could not be tried."""

    model: str = means("As it was named.")
    framework: str = means("That would have run it.")
    reason: str = means("Such as a package that is not installed.")


class ValidationResult(Model):
    """What `dlio validate --json` prints."""

    schema: int = means("The version of this format.", default=1)
    holds: bool = means("Whether every run passed.")
    input: Literal["images", "random"] = means("What the models were given.")
    samples: int = means("How many.")
    seed: int = means("Of the weights that were not stored, and of random input.")
    runs: list[RunFinding] = means("The reference, and then the others.")
    skipped: list[SkippedRun] = means("What could not be run here.")


@dataclass(frozen=True, kw_only=True)
class Validation:
    """What to compare, and on which input."""

    sources: tuple[ModelSource, ...]  # the first is the reference
    frameworks: tuple[str, ...] = ()  # of what is compared with it; or all that can run it
    precision: str | None = None
    device: str = "cpu"
    provider: str | None = None
    python: str | None = None  # of the worker that runs what is compared
    input_shape: tuple[int, ...] = ()
    seed: int = 0
    batch_size: int = 4
    samples: int | None = None
    tolerance: float | None = None
    images: Path | None = None
    labels: Path | None = None
    transform: ImageTransform = field(default_factory=ImageTransform)
    least_accuracy: dict[int, float] = field(default_factory=dict)  # by the k of top-k


@dataclass
class _Run:
    """A model in one framework, and what it has given so far."""

    options: ExecutorOptions
    stored_precision: str
    executor: Executor | None = None
    fault: str | None = None
    differences: dict[int, float] = field(default_factory=dict)  # the largest, by output
    peaks: dict[int, float] = field(default_factory=dict)  # the reference's largest magnitude, by output
    hits: dict[int, int] = field(default_factory=lambda: {1: 0, 5: 0})  # by the k of top-k

    def __str__(self) -> str:
        return f"{self.options.source.name} in {self.options.framework}"

    def fail(self, error: DlioError) -> None:
        self.fault = str(error).rstrip(".")

    def outputs(self, inputs: Floats) -> list[Floats]:
        """Run the inputs in batches of the model's size. The last is padded, and its outputs are cut back."""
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
        shapes = [list(output.shape) for output in outputs]
        wanted = [list(output.shape) for output in expected]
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


def _new_run(job: Validation, source: ModelSource, metadata: ModelMetadata, framework: str) -> _Run:
    device = job.device if job.device in ("cpu", "npu") or ":" in job.device else f"{job.device}:0"
    # On the CPU, a model runs in float32 unless it is quantised.
    keeps_precision = metadata.precision == "int8" if device == "cpu" else metadata.precision in TOLERANCES
    provider = job.provider if framework == "onnxruntime" else None
    keys = {
        "precision": job.precision or (metadata.precision if keeps_precision else "float32"),
        "provider": provider,
        "python": job.python,
        "input_shape": job.input_shape,
        # Tensor cores round float32, so they are turned off. Providers other than CUDA have no such switch.
        "tensor_cores": not (provider or "cuda").lower().startswith("cuda"),
    }
    batch = metadata.batch or job.batch_size
    options = ExecutorOptions(source, framework, RealModelKeys.validated(keys), batch, device, seed=job.seed)
    return _Run(options, metadata.precision)


def _open(run: _Run, stack: ExitStack) -> _Run:
    options = run.options
    check_devices((options.device,), options.framework)
    if options.keys.precision == "int8" and options.framework not in RUNTIMES:
        raise UsageError("int8 is for the inference runtimes. Name a file from `dlio convert` to compare with.")
    check_support(options.source, options.framework, options.keys)
    run.executor = load_executor(options)
    stack.callback(run.executor.close)
    if options.keys.input_shape not in ((), run.executor.input_shape):
        raise UsageError(f"{options.source.name} takes only samples of {list(run.executor.input_shape)}.")
    return run


def _open_reference(job: Validation, stack: ExitStack) -> _Run:
    """Open the first model on the CPU, in the first of its frameworks that is installed."""
    source = job.sources[0]
    metadata = metadata_of(source)
    on_the_cpu = replace(job, device="cpu", precision=None, provider=None, python=None)
    if source.kind == "engine":  # it runs nowhere else
        on_the_cpu = replace(on_the_cpu, device=job.device, precision=job.precision)
    if len(job.sources) == 1 and source.frameworks[0] in WORKER_FRAMEWORKS:  # only its accuracy is asked for
        on_the_cpu = replace(on_the_cpu, python=job.python)
    errors = []
    for framework in source.frameworks:
        try:
            return _open(_new_run(on_the_cpu, source, metadata, framework), stack)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def _frameworks_for(job: Validation, source: ModelSource, reference: _Run) -> list[str]:
    possible: Sequence[str] = source.frameworks
    if source == job.sources[0] and source.kind == "function":  # A function builds its model in one framework.
        possible = (reference.options.framework,)
    chosen = [framework for framework in possible if not job.frameworks or framework in job.frameworks]
    if not chosen:
        raise UsageError(f"{' and '.join(job.frameworks)} cannot run {source.name}. Only {' or '.join(possible)} can.")
    return chosen


def _runs_alike(one: ExecutorOptions, other: ExecutorOptions) -> bool:
    return (
        one.framework == other.framework
        and one.device == other.device
        and one.keys.precision == other.keys.precision
        and one.keys.provider == other.keys.provider
        and one.keys.python == other.keys.python
    )


def _open_source(
    job: Validation, source: ModelSource, reference: _Run, stack: ExitStack
) -> tuple[list[_Run], list[SkippedRun]]:
    """Open a model in each framework that can run it. A damaged file gives runs that have failed already."""
    frameworks = _frameworks_for(job, source, reference)
    try:
        metadata = metadata_of(source)
    except UsageError:
        raise
    except DlioError as error:
        damaged = _new_run(job, source, ModelMetadata(), frameworks[0])
        damaged.fail(error)
        return [damaged], []
    runs = []
    skipped = []
    for framework in frameworks:
        run = _new_run(job, source, metadata, framework)
        if len(job.sources) == 1 and _runs_alike(run.options, reference.options):
            continue
        try:
            _open(run, stack)
        except UsageError as error:
            asked_for = job.frameworks or (job.provider and framework == "onnxruntime")
            if asked_for:
                raise
            skipped.append(SkippedRun(model=source.name, framework=framework, reason=str(error)))
            continue
        except DlioError as error:
            run.fail(error)
        runs.append(run)
    if len(skipped) == len(frameworks):
        raise UsageError(" ".join(dict.fromkeys(skip.reason for skip in skipped)))
    return runs, skipped


def _open_others(job: Validation, reference: _Run, stack: ExitStack) -> tuple[list[_Run], list[SkippedRun]]:
    """Return the runs to compare with the reference, and those that cannot be made."""
    runs = []
    skipped = []
    for source in job.sources[1:] or job.sources:
        opened, not_opened = _open_source(job, source, reference, stack)
        runs += opened
        skipped += not_opened
    if job.provider and all(run.options.framework != "onnxruntime" for run in runs):
        raise UsageError("--provider is ONNX Runtime's, which runs none of the models that are compared.")
    return runs, skipped


def _inputs(job: Validation, paths: Sequence[Path], shape: tuple[int, ...], batch: int) -> Iterator[Floats]:
    if paths:
        return job.transform.batches(paths, shape, batch)
    # A quantised model was calibrated on the samples of the seed itself, so it is tested on others.
    return random_batches(shape, job.samples or RANDOM_SAMPLES, batch, job.seed + 1)


def _images(job: Validation) -> tuple[list[Path], NDArray[np.int64] | None]:
    paths, classes = labelled_images(job.images, job.labels) if job.images else ([], None)
    if job.least_accuracy and classes is None:
        raise UsageError("accuracy needs labelled images: --images with a subfolder for each class, or with --labels.")
    chosen = evenly_spaced(len(paths), job.samples)
    return [paths[index] for index in chosen], None if classes is None else np.array(classes)[chosen]


def _check_batch(reference: _Run, others: Sequence[_Run], inputs: Floats, classes: NDArray[np.int64] | None) -> None:
    """Give one batch to every run that has not failed."""
    expected = reference.outputs(inputs)
    if not expected:
        raise UsageError(f"{reference} gives no tensor to compare.")
    reference.compare(expected, expected)
    if reference.fault:
        for run in others:
            run.fault = run.fault or "the reference's output is not finite"
        return
    for index, output in enumerate(expected):
        reference.peaks[index] = max(reference.peaks.get(index, 0), float(abs(output).max(initial=0)))
    if classes is not None:
        reference.score(expected[0], classes)
    for run in others:
        if run.fault:
            continue
        try:
            outputs = run.outputs(inputs)
        except DlioError as error:
            run.fail(error)
            continue
        run.compare(outputs, expected)
        if classes is not None and not run.fault:
            run.score(outputs[0], classes)


def _tolerance(job: Validation, run: _Run, reference: _Run) -> float:
    """Return the tolerance that was given, or that of the coarsest precision on either side."""
    if job.tolerance is not None:
        return job.tolerance
    precisions = [run.stored_precision, run.options.keys.precision]
    precisions += [reference.stored_precision, reference.options.keys.precision]
    return max(TOLERANCES.get(precision, 0) for precision in precisions)


def _finding(job: Validation, run: _Run, reference: _Run, labelled_samples: int) -> RunFinding:
    fault = run.fault
    tolerance = _tolerance(job, run, reference)
    accuracy = {}
    if labelled_samples and not fault:
        accuracy = {top: hits / labelled_samples for top, hits in run.hits.items()}
    difference = None
    if not fault and run is not reference:
        shares = (largest / (reference.peaks[index] or 1) for index, largest in run.differences.items())
        difference = max(shares, default=0)
        if difference > tolerance:
            fault = f"it differs by {difference:.2g}, and {tolerance:g} is allowed"
    for top, least in job.least_accuracy.items():
        if not fault and accuracy[top] < least:
            fault = f"its top-{top} accuracy is {accuracy[top]:.2%}, under {least:.2%}"
    return RunFinding(
        model=run.options.source.name,
        framework=run.options.framework,
        framework_version=run.executor.version if run.executor else None,
        python=run.executor.python if run.executor else None,
        device=run.options.device,
        precision=run.options.keys.precision,
        stored_precision=run.stored_precision,
        difference=difference,
        tolerance=None if run is reference else tolerance,
        top1=accuracy.get(1),
        top5=accuracy.get(5),
        holds=not fault,
        fault=fault,
    )


def validate(job: Validation, progress: Progress) -> ValidationResult:
    """Run the reference and the others on the same inputs, and return what was found."""
    paths, classes = _images(job)
    samples = len(paths) or job.samples or RANDOM_SAMPLES
    with ExitStack() as stack:
        reference = _open_reference(job, stack)
        others, skipped = _open_others(job, reference, stack)
        if not others and classes is None:
            reasons = "".join(f" {skip.reason}" for skip in skipped)
            raise UsageError(
                f"there is nothing to compare {reference} with. Name another model too, or labelled --images.{reasons}"
            )
        assert reference.executor
        shape = reference.executor.input_shape
        for run in others:
            if run.executor and not run.fault and run.executor.input_shape != shape:
                run.fault = f"it takes samples of {list(run.executor.input_shape)}, and the reference {list(shape)}"
        batch = max(run.options.batch_size for run in (reference, *others))
        show = stack.enter_context(progress.task("Validating", samples, "samples"))
        done = 0
        for inputs in _inputs(job, paths, shape, batch):
            _check_batch(reference, others, inputs, None if classes is None else classes[done : done + len(inputs)])
            if reference.fault:
                break
            done += len(inputs)
            show(done)
    findings = [_finding(job, run, reference, 0 if classes is None else samples) for run in (reference, *others)]
    return ValidationResult(
        holds=all(finding.holds for finding in findings),
        input="images" if paths else "random",
        samples=samples,
        seed=job.seed,
        runs=findings,
        skipped=skipped,
    )
