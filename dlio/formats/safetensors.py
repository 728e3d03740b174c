"""safetensors: the length of a header, the header in JSON, and then the tensors end to end."""

import json
import math
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.errors import CorruptDataError, UsageError, damaged
from dlio.formats.base import FileLayout, Index, Layouts
from dlio.formats.choosing import ArraySize, choose_array
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.formats.sample_axis import has_row_labels, with_judged_axis
from dlio.formats.writer import ArrayWriter
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_LENGTH_BYTES = 8
_LARGEST_HEADER_BYTES = 100_000_000  # as in the safetensors library
_MOST_AXES = 32
_PAGE_BYTES = 4096
_NUMPY_TYPES = {
    "BOOL": np.dtype(bool),
    "C64": np.dtype("<c8"),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
# The bits of an element, for every type. NumPy lacks those that are added here.
ELEMENT_BITS = {name: 8 * dtype.itemsize for name, dtype in _NUMPY_TYPES.items()}
ELEMENT_BITS |= {"BF16": 16, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4}
ELEMENT_BITS |= dict.fromkeys(("F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"), 8)


class Tensor(NamedTuple):
    """A tensor, and the range of the file that holds it."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def _are_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(number) is int and 0 <= number < 2**63 for number in value)


def _tensor(name: str, entry: Any, data_start: int) -> Tensor:
    fields = entry if isinstance(entry, dict) else {}
    dtype = fields.get("dtype")
    shape = fields.get("shape", ())
    offsets = fields.get("data_offsets", ())
    if not (_are_counts(shape) and len(shape) <= _MOST_AXES and _are_counts(offsets) and len(offsets) == 2):
        raise CorruptDataError(_LENGTH_BYTES, f"the header gives the tensor {name!a} no sound shape and offsets")
    if not isinstance(dtype, str) or dtype not in ELEMENT_BITS:
        raise CorruptDataError(_LENGTH_BYTES, f"the header gives the tensor {name!a} no known dtype")
    start, end = offsets
    if math.prod(shape) * ELEMENT_BITS[dtype] != 8 * (end - start):
        raise CorruptDataError(_LENGTH_BYTES, f"the offsets of the tensor {name!a} do not fit {dtype} of {shape}")
    return Tensor(dtype, tuple(shape), data_start + start, data_start + end)


def parse_header(text: bytes, file_bytes: int) -> dict[str, Tensor]:
    """Return the tensors that a header names. They must fill the rest of the file, with no gap or overlap."""
    try:
        entries = json.loads(text.decode())
    except UnicodeDecodeError as error:
        raise CorruptDataError(_LENGTH_BYTES + error.start, "the header there is not UTF-8") from None
    except json.JSONDecodeError as error:
        offset = _LENGTH_BYTES + len(error.doc[: error.pos].encode())
        raise CorruptDataError(offset, "the header there is not a JSON object") from None
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise CorruptDataError(_LENGTH_BYTES, "the header there is not a JSON object")
    entries.pop("__metadata__", None)
    end = _LENGTH_BYTES + len(text)
    tensors = {name: _tensor(name, entry, end) for name, entry in entries.items()}
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end)):
        if tensor.start != end:
            raise CorruptDataError(end, f"the header has the tensor {name!a} begin at {tensor.start}, and not there")
        if tensor.end > file_bytes:
            raise CorruptDataError(file_bytes, f"it ends inside the tensor {name!a}")
        end = tensor.end
    if end != file_bytes:
        raise CorruptDataError(end, "the bytes from there belong to no tensor")
    return tensors


def read_tensors(source: MeteredFile) -> dict[str, Tensor]:
    """Read a file's header, and return its tensors."""
    length = int.from_bytes(source.read_at(0, _LENGTH_BYTES).tobytes(), "little")
    if length > min(source.size - _LENGTH_BYTES, _LARGEST_HEADER_BYTES):
        raise damaged(source.path, 0, f"it cannot have a safetensors header of {length:,} bytes")
    try:
        return parse_header(source.read_at(_LENGTH_BYTES, length).tobytes(), source.size)
    except CorruptDataError as error:
        raise damaged(source.path, error.offset, error.reason) from None


def _layout(tensor: Tensor, what: str, *, whole: bool) -> FileLayout:
    count, *shape = (1, *tensor.shape) if whole else tensor.shape or (1,)
    if not count:
        return FileLayout(0)
    size, spare = divmod(tensor.end - tensor.start, count)
    if spare or not size:
        raise UsageError(f"{what} has the shape {tensor.shape}, so its samples are empty, or are not whole bytes.")
    layout = FileLayout(count, tensor.start, size, record_bytes=size, shape=tuple(shape))
    bits = ELEMENT_BITS[tensor.dtype]
    if tensor.dtype in _NUMPY_TYPES:
        layout.dtype = _NUMPY_TYPES[tensor.dtype]
    elif bits < 8:
        layout.shape = (size,)
        layout.notes = (f"NumPy has no type for {tensor.dtype}, so a sample is delivered as its packed bytes.",)
    else:
        layout.dtype = np.dtype(f"<u{bits // 8}")
        layout.notes = (f"NumPy has no type for {tensor.dtype}, so its bits are delivered as {layout.dtype}.",)
    return layout


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    if keys.sample_axis not in (None, 0, "file"):
        raise UsageError("safetensors samples lie on the first axis. Set dataset.sample_axis to 0 or file.")
    tensors = read_tensors(source)
    sizes = {name: ArraySize((*one.shape, 1)[0], one.end - one.start) for name, one in tensors.items()}
    key = choose_array(source.path, sizes, keys.first_key)
    tensor = tensors[key]
    layout = _layout(tensor, f"the tensor {key} in {source.path}", whole=keys.sample_axis == "file")
    layout.key = key
    layout.holds = (f"the tensor {key}",)
    if layout.count != 1:  # A file of one sample is read whole.
        layout.passed_over_bytes = sum(size.bytes for name, size in sizes.items() if name != key)
    layout.detail = has_row_labels(tensor.shape, [one.shape for one in tensors.values()])
    return layout


def _index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    judged = with_judged_axis(paths, layouts, settings.dataset, lambda layout: layout.detail)
    return Index(paths, file_bytes, judged, settings)


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    tensors = read_tensors(source)
    tensor = tensors[str(layout.key)]
    return Description(f"a tensor of {list(tensor.shape)} in {tensor.dtype}", key=layout.key, keys=tuple(tensors))


class _Writer(ArrayWriter):
    """Writes the tensor `records` and any extra ones, with the samples on their first axis."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        names = {dtype: name for name, dtype in _NUMPY_TYPES.items()}
        if recipe.dtype not in names:
            raise UsageError(f"safetensors has no type for {recipe.dtype}. Change dataset.record_element_type.")
        self._dtype = names[recipe.dtype]

    def header(self, file: int) -> bytes:
        count = self.recipe.num_samples_per_file
        size = self.recipe.size_in(file)
        entries = {}
        start = 0
        for name, writer in {"records": self, **self.extras}.items():
            end = start + count * writer.recipe.size_in(file)
            shape = (count, *writer.recipe.shape_in(file))
            entries[name] = {"dtype": writer._dtype, "shape": shape, "data_offsets": (start, end)}
            start = end
        text = json.dumps(entries)
        # Align samples whose size is a multiple of a page. Otherwise reading each would touch one page more.
        alignment = _PAGE_BYTES if count > 1 and size % _PAGE_BYTES == 0 else 8
        text += " " * (-(_LENGTH_BYTES + len(text)) % alignment)
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text.encode()

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        super().write(sink, file, rows, pool)
        for extra in self.extras.values():
            for block in extra.blocks(file, rows):
                sink.write(block)
        return 0


FORMAT = Format("safetensors", "indexed", (), _scan, _index, _Writer, _describe)
