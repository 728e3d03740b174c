"""Finds the compressed files that repeat another, as `gunzip -k` and MosaicML's cache leave them."""

from collections import defaultdict

import numpy as np

from dlio._native.columns import Ints
from dlio.dataset.recognition import NameGroup, Survey
from dlio.errors import UsageError

_MOST_GROWTH = 1.05  # of bytes that do not compress
_HEADER_BYTES = 512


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


def compressed_copies(survey: Survey, sizes: Ints) -> Ints:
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
    too_large = (suffixes[order[places]] == "") & (sizes[copies] > _MOST_GROWTH * sizes[before] + _HEADER_BYTES)
    for place in np.flatnonzero(too_large)[:1].tolist():
        raise UsageError(
            f"{survey.found.paths[copies[place]]} is larger than {survey.found.paths[before[place]]}, so it is no "
            "compressed copy of it. Remove or rename one, or name the files to read in dataset.data_folder."
        )
    return copies
