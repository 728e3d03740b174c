"""Writes a model as ONNX or as OpenVINO IR."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dlio.compute.executor import Floats
from dlio.documents import Model, means
from dlio.errors import DlioError, UsageError, failed, gist
from dlio.extras import need
from dlio.models import ir, onnx_graphs
from dlio.models.exporting import exported
from dlio.models.metadata import metadata_of
from dlio.models.precisions import in_precision, random_batches
from dlio.models.sources import ModelSource
from dlio.study.images import ImageTransform, evenly_spaced, images_in

SUFFIXES = {"onnx": ".onnx", "openvino": ".xml"}
CALIBRATION_SAMPLES = 32


class QuantisationInput(Model):
    """The samples from which int8 took its scales."""

    input: Literal["images", "random"] = means("Their kind.")
    folder: str | None = means("Of the images.")
    samples: int = means("How many there were.")


class ConvertedFile(Model):
    """One model that was written."""

    path: str = means("Of its `.onnx` or `.xml` file.")
    batch_size: int | None = means("`null` if it takes any.")
    input_shape: list[int] = means("Of one sample.")
    bytes: int = means("With its weights.")


class ConversionResult(Model):
    """What `dlio convert --json` prints."""

    schema: int = means("The version of this format.", default=1)
    model: str = means("The source.")
    format: str = means("`onnx` or `openvino`.")
    precision: str = means("That the files hold.")
    seed: int = means("Of the weights that were not stored, and of random input.")
    calibration: QuantisationInput | None = means("If the model was quantised.")
    files: list[ConvertedFile] = means("One for each size of batch.")


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What to convert, and to what."""

    source: ModelSource
    framework: str  # that loads the source
    format: str
    output: Path  # a file, or a folder
    precision: str | None = None  # or the source's
    batches: tuple[int | None, ...] = (None,)
    input_shape: tuple[int, ...] = ()
    seed: int = 0
    samples: int | None = None
    images: Path | None = None
    transform: ImageTransform = field(default_factory=ImageTransform)
    symmetric: bool = False


def _paths(job: Conversion, precision: str) -> list[Path]:
    suffix = SUFFIXES[job.format]
    if job.output.suffix.lower() == suffix:
        if len(job.batches) == 1:
            return [job.output]
        return [job.output.with_stem(f"{job.output.stem}-b{batch}") for batch in job.batches]
    target = job.source.target
    stem = Path(os.path.abspath(target)).stem if os.path.exists(target) else target.rpartition(":")[2]
    return [job.output / f"{stem}-{precision}{f'-b{batch}' if batch else ''}{suffix}" for batch in job.batches]


def _files_of(path: Path) -> list[Path]:
    """Return a model's files, with the weights first, so that a model that can be seen is whole."""
    return [path.with_suffix(".bin"), path] if path.suffix.lower() == ".xml" else [path]


def _exists_error(path: Path) -> UsageError:
    return UsageError(f"{path} exists. Name another file or folder with --output.")


@contextmanager
def _all_or_none(paths: list[Path]) -> Iterator[Path]:
    """Yield a folder to write files of these names in, which then take their places together."""
    folder = paths[0].parent
    placed = []
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise _exists_error(taken[0])
    new_folders = [parent for parent in (folder, *folder.parents) if not os.path.lexists(parent)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        drafts = Path(tempfile.mkdtemp(prefix=".dlio-convert-", dir=folder))
        try:
            yield drafts
            for path in paths:
                with (drafts / path.name).open("rb") as draft:
                    os.fsync(draft.fileno())
            for path in paths:
                try:
                    path.touch(exist_ok=False)  # A rename alone would replace a file that has appeared since.
                except FileExistsError:
                    raise _exists_error(path) from None
                placed.append(path)
                (drafts / path.name).replace(path)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
    except BaseException as error:
        for undo in (*(path.unlink for path in placed), *(new.rmdir for new in new_folders)):
            with suppress(OSError):
                undo()
        if isinstance(error, OSError):
            raise failed("write in", folder, error) from None
        raise


def _check_runs_with_batch(
    source: ModelSource, model: Any, batch: int, shape: tuple[int, ...], stored: int | None
) -> None:
    """Run a graph that was made for another size of batch, which may hold that size in a constant."""
    ort = need("onnxruntime", "another size of batch")
    options = ort.SessionOptions()
    name = onnx_graphs.input_of(source, model).name
    options.log_severity_level = 4
    zeros = np.zeros((batch, *shape), onnx_graphs.input_type(source, model))
    refusal = f"{source.name} does not run with batches of {batch}, since its graph holds {stored}"
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        outputs = session.run(None, {name: zeros})
    except Exception as error:
        raise UsageError(f"{refusal}: {gist(error)}. Ask for that size.") from error
    for output, declared in zip(outputs, model.graph.output, strict=True):
        if onnx_graphs.first_axis(declared) == batch and len(output) != batch:
            raise UsageError(f"{refusal}. Ask for that size.")


class _Converter:
    def __init__(self, job: Conversion) -> None:
        self.job = job
        self._stored_precision, self._stored_batch = metadata_of(job.source)
        self.precision = job.precision or self._stored_precision
        self._quantises = self.precision == "int8" and self._stored_precision != "int8"
        self._count = job.samples or CALIBRATION_SAMPLES
        self._images = list[Path]()
        if not self._quantises and (job.images or job.symmetric or job.samples):
            raise UsageError("--images, --samples and --symmetric are for quantising a model, with --precision int8.")
        if job.images:
            paths = images_in(job.images)
            self._images = [paths[index] for index in evenly_spaced(len(paths), self._count)]

    @property
    def calibration(self) -> QuantisationInput | None:
        if not self._quantises:
            return None
        folder = str(self.job.images) if self.job.images else None
        samples = len(self._images) or self._count
        return QuantisationInput(input="images" if folder else "random", folder=folder, samples=samples)

    def _samples(self, shape: tuple[int, ...], batch: int) -> Iterator[Floats]:
        if self._images:
            return self.job.transform.batches(self._images, shape, batch)
        return random_batches(shape, self._count, batch, self.job.seed)

    def _onnx(self, batch: int | None, precision: str | None) -> Any:
        job = self.job
        source = self.job.source
        model = exported(source, job.framework, job.seed, job.input_shape, batch)
        shape = onnx_graphs.input_shape(source, model, job.input_shape)
        fixed_batch = onnx_graphs.fixed_batch(source, model)
        if fixed_batch and self._stored_batch not in (None, fixed_batch):
            _check_runs_with_batch(source, model, fixed_batch, shape, self._stored_batch)
        if precision is None:
            return model
        return in_precision(source, model, precision, self._samples(shape, fixed_batch or 1), symmetric=job.symmetric)

    def _ir(self, batch: int | None) -> Any:
        job = self.job
        source = self.job.source
        # OpenVINO itself turns float32 into float16 as it saves the file.
        compresses = self._stored_precision == "float32" and self.precision == "float16"
        if source.kind != "ir":
            return ir.read(source, self._onnx(batch, None if compresses else self.precision))
        if self.precision != self._stored_precision and not compresses:
            raise UsageError(
                f"{source.name} is IR in {self._stored_precision}, which cannot become {self.precision}. "
                "Convert the model that it came from."
            )
        model = ir.read(source)
        return ir.reshaped(source, model, batch, ir.input_shape(source, model, job.input_shape))

    def write(self, path: Path, drafts: Path, batch: int | None) -> ConvertedFile:
        """Write into `drafts` the model that is to become `path`."""
        draft = drafts / path.name
        job = self.job
        source = self.job.source
        if job.format == "onnx":
            model = self._onnx(batch, self.precision)
            draft.write_bytes(model.SerializeToString())
        else:
            model = self._ir(batch)
            need("openvino", "IR").save_model(model, draft, compress_to_fp16=self.precision == "float16")
        kind = onnx_graphs if job.format == "onnx" else ir
        return ConvertedFile(
            path=str(path),
            batch_size=kind.fixed_batch(source, model),
            input_shape=list(kind.input_shape(source, model, job.input_shape)),
            bytes=sum(file.stat().st_size for file in _files_of(draft)),
        )


def convert(job: Conversion) -> ConversionResult:
    """Write a file for each size of batch: all of them, or none."""
    source = job.source
    files = []
    if source.kind == "ir" and job.format == "onnx":
        raise UsageError(f"no library writes IR as ONNX. Convert the model that {source.name} came from.")
    need("onnx" if job.format == "onnx" else "openvino", "dlio convert")
    converter = _Converter(job)
    paths = _paths(job, converter.precision)
    with _all_or_none([part for path in paths for part in _files_of(path)]) as drafts:
        for path, batch in zip(paths, job.batches, strict=True):
            try:
                files.append(converter.write(path, drafts, batch))
            except (DlioError, OSError):
                raise
            except Exception as error:
                raise DlioError(f"converting {source.name} failed: {gist(error.__cause__ or error)}.") from error
    return ConversionResult(
        model=source.name,
        format=job.format,
        precision=converter.precision,
        seed=job.seed,
        calibration=converter.calibration,
        files=files,
    )
