"""Settles what only all the files of a dataset show, and picks the index for them."""

from dataclasses import replace

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.errors import AmbiguousArrayError, UsageError
from dlio.formats.base import FileLayout, Index, Layouts
from dlio.formats.hdf5.chunked import ChunkIndex, RunIndex, keeps_layers
from dlio.formats.hdf5.layers import LayerIndex, are_worth_keeping
from dlio.formats.hdf5.library import H5pyIndex
from dlio.formats.hdf5.scanning import AbsentKey, whole
from dlio.formats.hdf5.series import matching
from dlio.formats.sample_axis import with_judged_axis
from dlio.workload.loader_settings import LoaderSettings

_UNCHANGED = ("detail.chunks", "bounds")


def _whole_if_own(layout: FileLayout) -> FileLayout:
    """As `whole`, which cannot join rows that lie in other files or have variable length."""
    if not layout.count or layout.detail.whole:
        return layout
    if layout.detail.runs is not None or layout.detail.ragged:
        raise UsageError(
            f"the dataset {layout.key} looks like one sample. Set dataset.sample_axis to file if it is, "
            "or to 0 if its first axis counts samples."
        )
    return whole(layout)


def _with_lone_members(layouts: Layouts, patterns: set[str]) -> Layouts:
    """Take as one sample an array that is alone in its file, where other files have a series of its name."""

    def change(layout: FileLayout) -> FileLayout:
        is_lone = layout.count and layout.detail.runs is None
        if is_lone and any(matching([str(layout.key)], pattern) for pattern in patterns):
            return replace(_whole_if_own(layout), holds=("",))
        return layout

    return layouts.mapped(change, _UNCHANGED)


def make_index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    keys = settings.dataset
    for layout in layouts.kinds:
        if isinstance(layout.detail, AbsentKey):
            raise AmbiguousArrayError(layout.detail.message, tuple(layout.detail.choices))
    has_series = any(layout.count and layout.detail.is_series for layout in layouts.kinds)
    if has_series and keys.sample_axis is None:
        patterns = {str(layout.key) for layout in layouts if layout.count and layout.detail.is_series}
        if any(layout.count and not layout.detail.is_series for layout in layouts.kinds):
            layouts = _with_lone_members(layouts, patterns)
    else:
        layouts = with_judged_axis(
            paths, layouts, keys, lambda layout: layout.detail.has_row_labels, _whole_if_own, _UNCHANGED
        )
    stored = [layout.detail for layout in layouts.kinds if layout.count]
    if any(storage.chunks is None for storage in stored):
        return H5pyIndex(paths, file_bytes, layouts, settings)
    has_runs = any(storage.runs is not None for storage in stored)
    if not has_runs and all(storage.contiguous for storage in stored):
        return Index(paths, file_bytes, layouts, settings)
    index = (RunIndex if has_runs else ChunkIndex)(paths, file_bytes, layouts, settings)
    return LayerIndex(index, settings) if keeps_layers(settings) and are_worth_keeping(index) else index
