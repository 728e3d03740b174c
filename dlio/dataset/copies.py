"""Finds the compressed files that repeat another, as `gunzip -k` and MosaicML's cache leave them."""

from collections import defaultdict

import numpy as np

from dlio._native.columns import Ints
from dlio.dataset.recognition import NameGroup, Survey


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


def compressed_copies(survey: Survey) -> Ints:
    """Return all but one of the files whose paths differ only in a compression's suffix. A plain one is kept."""
    files = _in_several_forms(survey)
    if not len(files):
        return files
    suffixes = survey.each_file(lambda series: series.name.compression, str)[files]
    paths = survey.found.paths.chosen(files)
    plain_paths = (path[: len(path) - len(suffix)] for path, suffix in zip(paths, suffixes, strict=True))
    hashes = np.fromiter(map(hash, plain_paths), np.int64)
    order = np.lexsort((suffixes, hashes))
    copies: Ints = files[order[1:][np.diff(hashes[order]) == 0]]
    return copies
