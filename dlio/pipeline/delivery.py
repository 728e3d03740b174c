"""What a batch needs to know of its samples, beyond their bytes: their keys, types and shapes."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio._native.columns import FILE, IMAGE_WIDTH, ROW
from dlio.dataset.fields import LABEL
from dlio.errors import UsageError
from dlio.formats.base import FileLayout, GroupedIndex, Index
from dlio.workload.keys.dataset import traits_of
from dlio.workload.loader_settings import LoaderSettings, Resized, resized_bytes

if TYPE_CHECKING:
    from dlio.dataset.classes import Classes

_BYTE = np.dtype(np.uint8)


def _classes_of(index: Index) -> "Classes | None":
    from dlio.dataset.classes import classes_of  # It imports the rules for names, which most runs do not need.

    return classes_of(index)


def holds_bytes(index: Index) -> bool:
    """Return whether an index's samples are plain runs of bytes, as an encoded image is."""
    return all(layout.dtype == _BYTE and len(layout.shape) == 1 for layout in index.layouts.kinds if layout.count)


def pipeline_decodes_images(index: Index, settings: LoaderSettings) -> bool:
    """Return whether the pipeline decodes images from the bytes that an index delivers."""
    keys = settings.dataset
    wanted = keys.decode_images and traits_of(keys.format).holds_images and settings.reader.data_loader != "synthetic"
    return wanted and not index.decodes_images and holds_bytes(index)


@dataclass(frozen=True)
class SampleType:
    """The type and shape of one key's samples."""

    index: Index
    is_decoded: bool = False  # whether the pipeline decoded images, and noted the width of each in its table

    @property
    def shapes_vary(self) -> bool:
        """Whether samples of one file and one length may yet differ in shape."""
        return self.is_decoded or self.index.shapes_vary

    def of(self, sample: list[int]) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """Return the type and the shape of the sample in one row of a table."""
        if self.is_decoded:
            return _BYTE, (-1, sample[IMAGE_WIDTH], 3) if sample[IMAGE_WIDTH] else (-1,)
        return self.index.layout(sample[FILE]).dtype, self.index.shape_of(sample[FILE], sample[ROW])


def _uniform(index: Index, settings: LoaderSettings, dtype: np.dtype[Any], shape: tuple[int, ...]) -> SampleType:
    layout = FileLayout(1, dtype=dtype, shape=shape)
    return SampleType(Index(index.paths, index.file_bytes, [layout], settings))


@dataclass(eq=False)
class Delivery:
    """The keys of an epoch's batches. A table has one set of columns for each of `types`, side by side."""

    index: Index
    settings: LoaderSettings
    names: tuple[str | None, ...]
    types: list[SampleType]

    @classmethod
    def of(cls, index: Index, settings: LoaderSettings) -> "Delivery":
        names = (settings.dataset.first_key or index.layout(0).key, *(field.name for field in index.fields))
        types = [SampleType(part, pipeline_decodes_images(part, settings)) for part in index.key_indexes()]
        if resized := Resized.of(settings):
            types[0] = _uniform(index, settings, resized.dtype, resized.shape)
        return cls(index, settings, names, types)

    def of_one(self, name: str, sample_type: SampleType) -> "Delivery":
        """Return the delivery of batches that have only one of these keys."""
        return Delivery(self.index, self.settings, (name,), [sample_type])

    @cached_property
    def classes(self) -> "Classes":
        """Raises if the files do not lie in a folder for each class."""
        classes = _classes_of(self.index)
        if classes is None:
            raise self.no_such_key(LABEL)
        return classes

    @cached_property
    def label_type(self) -> SampleType:
        return _uniform(self.index, self.settings, np.dtype(np.int64), ())

    def no_such_key(self, name: str) -> UsageError:
        folders = ", and the files do not lie in a folder for each class" if name == LABEL else ""
        has = ", ".join(filter(None, self.names)) or "no key"
        return UsageError(f"the batches have no key {name}{folders}. They have {has}: list more in dataset.key.")


def check_delivery(index: Index, settings: LoaderSettings, *, generated: bool, in_rounds: bool) -> None:
    """Refuse keys, or a decoding of images, that cannot be delivered. Ranks that read together do so `in_rounds`."""
    keys = settings.dataset
    if settings.reader.data_loader == "synthetic":
        if len(keys.all_keys) > 1:
            raise UsageError("a synthetic sample has only one key. Name one in dataset.key.")
        return
    if in_rounds and len(index.read_apart()) > 1:
        raise UsageError(
            "ranks that read together cannot read several arrays for each sample. "
            "Name one in dataset.key, or leave reader.file_access and storage.engine unset."
        )
    traits = traits_of(keys.format)
    if keys.decode_images and traits.holds_images and not index.decodes_images:
        if generated:
            raise UsageError(f"generated {keys.format} samples are noise, and no images. Unset dataset.decode_images.")
        if not holds_bytes(index):
            raise UsageError(
                "dataset.decode_images is set, but the samples are numbers, and no encoded images. "
                "Name the images in dataset.key, and first if it is a list."
            )
    if not traits.has_keys and keys.all_keys[1:] == (LABEL,) and not _classes_of(index):
        raise UsageError(f"dataset.key names {LABEL}, but the files do not lie in a folder for each class.")


def delivers_views(index: Index, settings: LoaderSettings, *, in_rounds: bool, is_first_key: bool = True) -> bool:
    """Return whether a key's samples can be views of their groups.

    A few shuffled samples would keep whole groups in memory. Resizing, images and comparing need a window's buffer.
    """
    reader = settings.reader
    in_order = reader.access == "stream" or reader.sample_shuffle == "off"
    worked_on = is_first_key and (resized_bytes(settings) or reader.verify == "content")
    as_stored = not (worked_on or pipeline_decodes_images(index, settings))
    return isinstance(index, GroupedIndex) and in_order and as_stored and not in_rounds
