"""Reads files for a framework's loader as training code usually does: with h5py, NumPy, pandas or Pillow."""

import importlib
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.dataset.discovery import Dataset
from dlio.errors import DlioError
from dlio.formats import indexed_binary, pixels
from dlio.formats.base import FileLayout, examples
from dlio.pipeline.frameworks.checks import LIBRARIES, refusal
from dlio.workload.keys.dataset import IMAGES, INDEXED_BINARY

_PANDAS_CODECS = {"deflate": "zip", "stored": "zip"}


def sample_bytes(layout: FileLayout) -> int:
    if -1 in layout.shape:
        return layout.decoded_bytes or layout.stride or 1
    return math.prod(layout.shape) * layout.dtype.itemsize


class _IndexedBinary:
    """Reads indexed binary as DLIO's two readers do: from a memory map, or with a seek and a read."""

    def __init__(self, path: str, stack: ExitStack, *, mapped: bool) -> None:
        offsets_suffix, sizes_suffix = indexed_binary.FORMAT.companions
        self._offsets = np.memmap(path + offsets_suffix, "<i8", "r")
        self._sizes = np.memmap(path + sizes_suffix, "<i8", "r")
        self._map = np.memmap(path, np.uint8, "r") if mapped else None
        self._file = stack.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115

    def _sample(self, offset: int, size: int) -> Bytes:
        if self._map is None:
            self._file.seek(offset)
        data = np.fromfile(self._file, np.uint8, size) if self._map is None else self._map[offset : offset + size]
        if len(data) < size:
            raise EOFError(f"it ends inside the sample at offset {offset}")
        return data

    def __getitem__(self, rows: Any) -> Bytes:
        return np.stack(list(map(self._sample, self._offsets[rows].tolist(), self._sizes[rows].tolist())))


class LibraryReader:
    """Reads samples with the format's usual library. They are returned as bytes, since tensors lack some types."""

    def __init__(self, dataset: Dataset) -> None:
        self._index = dataset.index
        self._keys = dataset.settings.dataset
        self.name = LIBRARIES[str(self._keys.format)]
        self._package = importlib.import_module(self.name)
        self.loads_whole = str(self._keys.format) in ("npz", "csv")
        self.uniform = len(examples(self._index.layouts, sample_bytes)) == 1
        reader = dataset.settings.reader
        self._format = self._keys.format
        self._mapped = self._format == "mmap_indexed_binary" and not reader.dont_use_mmap
        if self._format == "hdf5" and any(x.count and x.detail.is_series for x in self._index.layouts.kinds):
            raise refusal("the samples are datasets of their own, and h5py's reader here slices a single one")
        if self._format in IMAGES and not self._keys.decode_images:
            self.uniform = bool(self._index.file_bytes.min() == self._index.file_bytes.max())
        if self._format in INDEXED_BINARY and any(layout.bounds is not None for layout in self._index.layouts.kinds):
            self.uniform = False
            if reader.access == "stream":
                raise refusal("the samples of a file vary in size", "Use reader.access=indexed")

    @contextmanager
    def _reading(self, file: int) -> Iterator[None]:
        try:
            yield
        except DlioError:
            raise
        except Exception as error:  # each library has errors of its own, and lets those of its codecs through
            self._index.paths.check(file)
            raise DlioError(
                f"{self.name} cannot read {self._index.paths[file]}: {str(error).strip() or type(error).__name__}. "
                "Without reader.use_framework_loader, dlio reads it or says what is wrong with it."
            ) from None

    def open(self, file: int, stack: ExitStack) -> Any:
        """Open a file and return its array, which `rows` can slice until `stack` is closed.

        An array that does not hold the samples that the index found is refused.
        """
        path = self._index.paths[file]
        layout = self._index.layout(file)
        with self._reading(file):
            array = self._load(path, layout, stack)
        self._index.paths.check(file)  # check after opening, so that the file cannot change unnoticed in between
        if self._format in (*IMAGES, *INDEXED_BINARY):  # these formats have no sample axis to check
            return array
        whole = layout.count == 1 or array.shape[:1] == (layout.count,)
        if not whole or array.nbytes != layout.count * sample_bytes(layout):
            raise refusal(
                f"{self.name} finds an array of the shape {array.shape} in {path}, "
                f"which does not hold its {layout.count} samples of {sample_bytes(layout)} bytes as rows"
            )
        return array

    def _load(self, path: str, layout: FileLayout, stack: ExitStack) -> Any:
        if self._format in INDEXED_BINARY:
            return _IndexedBinary(path, stack, mapped=self._mapped)
        if self._format in IMAGES:
            with open(path, "rb") as file:
                return pixels.rgb_of(pixels.opened(file)) if self._keys.decode_images else np.fromfile(file, np.uint8)
        if self.name == "h5py":
            from dlio.formats.hdf5.library import samples_in

            return samples_in(stack.enter_context(self._package.File(path, "r")), layout)
        if self.name == "pandas":
            codec = _PANDAS_CODECS.get(layout.stream.codec, layout.stream.codec) if layout.stream else None
            frame = self._package.read_csv(
                path,
                header=0 if layout.detail.has_heading else None,
                encoding=layout.detail.dialect.encoding,
                compression=codec,
                low_memory=False,
            )
            return frame.select_dtypes("number").to_numpy(np.float64)
        if not self.loads_whole:
            return np.load(path, mmap_mode="r" if layout.count > 1 else None)
        with np.load(path) as archive:
            return archive[layout.key]

    def rows(self, file: int, array: Any, start: int, stop: int) -> Bytes:
        with self._reading(file):
            rows = np.asarray(array[...] if self._index.layout(file).count == 1 else array[start:stop])
            # A mapped file is read only when it is copied.
            rows = np.require(rows, requirements=["C", "W"])
        return rows.reshape(-1).view(np.uint8).reshape(stop - start, -1)
