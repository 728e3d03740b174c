"""Finds the compressed files that repeat another, as `gunzip -k` and MosaicML's cache leave them."""

from collections import defaultdict
from itertools import chain

import numpy as np

from dlio._native.columns import Ints
from dlio.dataset.recognition import NameGroup, Survey
from dlio.errors import UsageError
from dlio.storage.catalog import Catalog

_MOST_GROWTH = 1.05  # of bytes that do not compress
_HEADER_BYTES = 512
_COMPARED_BYTES = 4096
_PAIRS_COMPARED = 8


def _in_several_forms(survey: Survey) -> Ints:
    """Return the files whose like is also there with another compression, or with none."""
    forms = defaultdict[str | None, set[str]](set)
    for name in (series.name for series in survey.series if not series.name.role):
        forms[name.kind].add(name.compression)
        forms[name.suffix].add(name.compression)

    def has_other_forms(series: NameGroup) -> bool:
        name = series.name
        return not name.role and (len(forms[name.kind]) > 1 or len(forms[name.suffix]) > 1)

    return np.flatnonzero(survey.each_file(has_other_forms))


def _begins_alike(catalog: Catalog, survey: Survey, plain: int, compressed: int) -> bool:
    """Return whether a compressed file begins as a plain one does, as far as dlio can decompress it."""
    from dlio.formats.detection import decompressed_start

    with catalog.reading(survey.found, compressed) as opened:
        start = decompressed_start(opened.read(_COMPARED_BYTES), opened, _COMPARED_BYTES)
    with catalog.reading(survey.found, plain) as opened:
        return bool(opened.read(len(start)) == start)


def compressed_copies(catalog: Catalog, survey: Survey, sizes: Ints) -> Ints:
    """Return all but one of the files whose paths differ only in a compression's suffix. A plain one is kept."""
    files = _in_several_forms(survey)
    if not len(files):
        return files
    suffixes = survey.each_file(lambda series: series.name.compression, str)[files]
    paths = survey.found.paths.chosen(files)
    plain_paths = (path[: len(path) - len(suffix)] for path, suffix in zip(paths, suffixes, strict=True))
    hashes = np.fromiter(map(hash, plain_paths), np.int64)
    order = np.lexsort((suffixes, hashes))
    places = np.flatnonzero(np.diff(hashes[order]) == 0)
    before = files[order[places]]
    copies: Ints = files[order[places + 1]]
    beside_plain = suffixes[order[places]] == ""
    too_large = beside_plain & (sizes[copies] > _MOST_GROWTH * sizes[before] + _HEADER_BYTES)
    compared = np.flatnonzero(beside_plain & (sizes[copies] > 0) & (sizes[before] > 0))[:_PAIRS_COMPARED].tolist()
    unlike = (place for place in compared if not _begins_alike(catalog, survey, before[place], copies[place]))
    for place in chain(np.flatnonzero(too_large).tolist(), unlike):
        raise UsageError(
            f"{survey.found.paths[copies[place]]} is no compressed copy of {survey.found.paths[before[place]]}: it "
            f"{'is larger' if too_large[place] else 'begins otherwise'}. Remove or rename one, or name the files to "
            "read in dataset.data_folder."
        )
    return copies
