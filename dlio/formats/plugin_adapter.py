"""Adapts a plug-in's `dlio.plugins.Format` to the interface of the built-in formats."""

import io
import math
from functools import partial
from typing import NoReturn

import numpy as np

from dlio import plugins
from dlio._native.columns import AT, FILE, LENGTH, OFFSET, Ints
from dlio._native.paths import Paths
from dlio.errors import CorruptDataError, DlioError, UsageError, damaged
from dlio.formats.base import DecodeTask, FileLayout, Layouts, OffsetIndex
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings


def _decodes(plugin: plugins.Format) -> bool:
    return type(plugin).decode is not plugins.Format.decode


def _scan(plugin: plugins.Format, source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    try:
        found = plugin.locate(io.BufferedReader(source))
        if not isinstance(found, plugins.Samples):
            raise UsageError(
                f"{type(plugin).__name__}.locate gives {type(found).__name__}, and not dlio.plugins.Samples."
            )
        offsets, lengths = np.broadcast_arrays(*(np.array(values, np.int64, ndmin=1) for values in found[:2]))
    except DlioError:
        raise
    except Exception as error:
        raise damaged(source.path, min(source.tell(), source.size), f"{type(error).__name__}: {error}") from error
    dtype = np.dtype(found.dtype)
    shape = tuple(found.shape)
    ends = offsets + lengths
    if not len(offsets):
        return FileLayout(0)
    if (
        offsets.ndim > 1
        or min(offsets.min(), lengths.min()) < 0
        or (offsets[1:] < ends[:-1]).any()
        or ends.max() > source.size
    ):
        raise damaged(source.path, source.size, "its samples overlap, descend or run past its end")
    size = abs(math.prod(shape)) * dtype.itemsize
    if dtype.hasobject or not size or (_decodes(plugin) and -1 in shape):
        raise UsageError(f"{type(plugin).__name__}.locate gives {dtype} and {shape}, which its samples cannot have.")
    if not _decodes(plugin) and (lengths % size if -1 in shape else lengths != size).any():
        raise damaged(source.path, int(offsets[0]), f"the lengths of its samples do not fit {dtype} and {shape}")
    layout = FileLayout(len(offsets), bounds=np.concatenate(([0], np.cumsum(lengths))), dtype=dtype, shape=shape)
    layout.record_bytes = float(lengths.mean())
    layout.decoded_bytes = size
    layout.detail = offsets.copy()
    return layout


class _Index(OffsetIndex):
    """The index of a plug-in's format. It calls the plug-in's `decode`, if there is one, for each sample."""

    def __init__(
        self, plugin: plugins.Format, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings
    ) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._plugin = plugin
        self.copies = _decodes(plugin)
        self._sizes = self.column("decoded_bytes")

    def locate(self, samples: Ints) -> Ints:
        samples[:, LENGTH] = self._sizes[samples[:, FILE]]
        return super().locate(samples)

    def decode(self, job: DecodeTask) -> None:
        if not self.copies:
            super().decode(job)
            return
        for row, (sample, piece) in enumerate(zip(job.samples.tolist(), job.pieces.tolist(), strict=True)):
            layout = self.layout(sample[FILE])
            out = job.out[sample[AT] : sample[AT] + sample[LENGTH]]
            try:
                values = np.asarray(self._plugin.decode(job.raw[piece[AT] : piece[AT] + piece[LENGTH]].data))
                np.copyto(out.view(layout.dtype).reshape(layout.shape), values.reshape(layout.shape), "safe")
            except Exception as error:
                raise CorruptDataError(piece[OFFSET], f"{type(error).__name__}: {error}", row) from error


def adapted(name: str, plugin: plugins.Format) -> Format:
    def no_writer(recipe: Recipe) -> NoReturn:
        raise UsageError(f"{name} is a plug-in's format, which dlio reads and does not generate.")

    description = Description(f"as {type(plugin).__name__} locates it")
    return Format(
        name, plugin.access, (), partial(_scan, plugin), partial(_Index, plugin), no_writer, lambda *_: description
    )
