"""Judges whether array files are shards, whose rows are samples, or each hold one picture, volume or recording."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dlio._native.paths import Paths
from dlio.errors import UsageError
from dlio.formats.base import FileLayout, Layouts
from dlio.formats.split_names import is_split_name
from dlio.workload.keys.dataset import DatasetKeys

_GENERATED_NAME = re.compile(r"_\d+_of_\d+\.\w+$")  # by dlio or by DLIO
_SHARD_NAME = re.compile(r"(?<![a-z])(shard|part|chunk|batch)s?(?![a-z])|\d-of-\d", re.IGNORECASE)
_UNET3D_NAME = re.compile(r"case_\d+_[xy]\.np[yz]")  # as MLPerf's preprocessing names the volumes of KiTS19
_FILES_JUDGED = 256
_MANY_FILES = 6
_LEAST_SIDE = 16  # of a picture or a volume
_MOST_SIDE = 8192
_FEWEST_POINTS = 256
_MOST_SMALL_SHARDS = 64
_PICTURE_ASPECTS = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 10, 16 / 9, 2)
_TAKEN_AS_ROWS = "Each file looks like a small shard of rows. dataset.sample_axis=file would make it one sample."
_TAKEN_WHOLE = "Each file looks like one picture or volume, and is one sample. dataset.sample_axis=0 would read rows."


class FileArray(NamedTuple):
    """The array of one file. `has_row_labels` says that the file marks its rows as samples, as by a label for each."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    has_row_labels: bool = False


class Judgement(NamedTuple):
    """Whether each file is one sample, and what to tell the user where shapes alone have decided that."""

    whole: bool
    notes: tuple[str, ...] = ()


def has_row_labels(shape: tuple[int, ...], shapes: Sequence[tuple[int, ...]]) -> bool:
    """Return whether a file has a label for each row of its array of `shape`. `shapes` are those of all its arrays."""
    alike = [other for other in shapes if other[:1] == shape[:1]]
    return len(alike) > 1 and any(other[1:] in ((), (1,)) for other in alike)


def _are_sides(sides: tuple[int, ...], aspect: int, least: int = _LEAST_SIDE) -> bool:
    """Return whether these could be the sides of a picture or a volume, with none over `aspect` times another."""
    return least <= min(sides) and max(sides) <= min(aspect * min(sides), _MOST_SIDE)


def _has_channels_last(array: FileArray) -> bool:
    least = _LEAST_SIDE // 2 if array.dtype.kind == "u" else _LEAST_SIDE
    return len(array.shape) == 3 and array.shape[2] in (1, 3, 4) and _are_sides(array.shape[:2], 4, least)


def _has_channels_first(array: FileArray) -> bool:
    return len(array.shape) in (3, 4) and array.shape[0] in (2, 3, 4) and _are_sides(array.shape[1:], 4)


def _is_plane_or_volume(array: FileArray) -> bool:
    shape = array.shape
    if len(shape) == 3 and _are_sides(shape[1:], 4):  # A scan may have far fewer slices than a slice has rows.
        return _LEAST_SIDE // 2 <= shape[0] <= 2 * max(shape[1:])
    return len(shape) == 2 and _are_sides(shape, 2)


def _is_square_with_bands(array: FileArray) -> bool:
    return len(array.shape) == 3 and array.shape[0] == array.shape[1] >= _LEAST_SIDE


def _is_point_cloud(array: FileArray) -> bool:
    return array.shape[1:] == (3,) and array.dtype.kind == "f" and array.shape[0] >= _FEWEST_POINTS


def _has_picture_aspect(array: FileArray) -> bool:
    short, long = sorted(array.shape)
    return any(abs(long / aspect - short) < 1 for aspect in _PICTURE_ASPECTS)


def _are_small_shards(arrays: Sequence[FileArray]) -> bool:
    """Return whether a few matrices are rows of features, although they have about the sides of a picture.

    Features come in widths such as 128 or 768, and not in the types of pixels. Shards have a round count of rows, or
    about equal counts, and one of them may hold what was left over.
    """
    if len(arrays) > _MOST_SMALL_SHARDS or len({array.shape[1:] for array in arrays}) > 1 or len(arrays[0].shape) != 2:
        return False
    dtype = arrays[0].dtype
    width = arrays[0].shape[1]
    lengths = sorted(array.shape[0] for array in arrays)[1:]
    are_features = (dtype.kind == "f" or dtype.itemsize >= 4) and width > 0 and width // (width & -width) in (1, 3)
    are_counts = lengths[0] % 50 == 0 if lengths[0] == lengths[-1] else lengths[-1] <= 1.6 * lengths[0]
    return are_features and are_counts and 2 * sum(map(_has_picture_aspect, arrays)) <= len(arrays)


def _lie_in_class_folders(arrays: Sequence[FileArray]) -> bool:
    folders = {os.path.basename(os.path.dirname(array.path)) for array in arrays}
    classes = [name for name in folders if "=" not in name and not is_split_name(name)]
    return len(classes) > 1 and not any(map(_SHARD_NAME.search, classes))


def _doubt(arrays: Sequence[FileArray]) -> str | None:
    """Return why the files may each be one sample, or None if they look like shards."""

    def most(test: Callable[[FileArray], bool]) -> bool:
        return 2 * sum(map(test, arrays)) > len(arrays)

    lengths = [array.shape[0] for array in arrays]
    many = len(arrays) >= _MANY_FILES
    if most(_has_channels_last) or (len(arrays) > 1 and len(set(lengths)) == 1 and most(_has_channels_first)):
        return "looks like a picture or a volume with its channels"
    if len(arrays) > 1 and most(_is_square_with_bands):
        return "looks like a square picture with its bands"
    if len(set(lengths)) == 1 and 2 * len({array.shape for array in arrays}) > len(arrays) > 1:
        return "differs from the other files in all but its first axis, as spectrograms do"
    if many and most(_is_point_cloud):
        return "looks like a point cloud, as the other files do"
    if _lie_in_class_folders(arrays) and most(lambda array: len(array.shape) <= 3 and array.shape[0] <= _MOST_SIDE):
        return "lies in what looks like the folder of a class"
    # Shards agree in all axes but the first, and seldom have as many samples as a sample has rows and columns.
    unlike_shards = len({array.shape[1:] for array in arrays}) > 1 or most(lambda array: len(set(array.shape)) == 1)
    if (many or (len(arrays) > 1 and unlike_shards)) and most(_is_plane_or_volume):
        return "looks like a picture or a volume, as the other files do"
    if many and 2 * len(set(lengths)) > len(lengths) and max(lengths) >= max(1.25 * sorted(lengths)[1], _LEAST_SIDE):
        return "differs in length from the other files, as recordings do"
    if many and most(lambda array: len(array.shape) == 1 and array.shape[0] >= _LEAST_SIDE):
        return "is one vector, as the other files are"
    return None


def ask_for_axis(array: FileArray, doubt: str) -> UsageError:
    return UsageError(
        f"the array in {array.path} has the shape {array.shape}, and {doubt}. Set dataset.sample_axis to file if each "
        "file is one sample, or to 0 if its first axis counts samples."
    )


def judge(arrays: Sequence[FileArray]) -> Judgement:
    """Return whether each array is plainly one sample, or they are shards. Refuse what could be either."""
    names = [os.path.basename(array.path) for array in arrays]
    if any(map(_GENERATED_NAME.search, names)) or any(array.has_row_labels for array in arrays):
        return Judgement(whole=False)
    if names and all(map(_UNET3D_NAME.fullmatch, names)):
        return Judgement(whole=True, notes=(_TAKEN_WHOLE,))
    if all(array.shape[:1] in ((), (1,)) for array in arrays):  # Either reading gives one sample a file.
        return Judgement(whole=False)
    arrays = [array for array in arrays if array.shape]
    named_as_shards = all(map(_SHARD_NAME.search, names))
    pictures = [array for array in arrays if _has_channels_last(array) and array.shape[2] > 1]
    if len(pictures) == len(arrays) and not named_as_shards:
        # Floats of this shape may as well be a shard of point clouds.
        if all(array.dtype.kind == "u" for array in arrays) or _lie_in_class_folders(arrays):
            return Judgement(whole=True, notes=(_TAKEN_WHOLE,))
    elif named_as_shards:
        return Judgement(whole=False)
    colour_first = all(_has_channels_first(array) and array.shape[:-2] == (3,) for array in arrays)
    if colour_first and len(arrays) >= _MANY_FILES:
        return Judgement(whole=True, notes=(_TAKEN_WHOLE,))
    doubt = _doubt(arrays)
    if doubt and (len(arrays) < _MANY_FILES or _lie_in_class_folders(arrays) or not _are_small_shards(arrays)):
        raise ask_for_axis(arrays[0], doubt)
    return Judgement(whole=False, notes=(_TAKEN_AS_ROWS,) if doubt else ())


def as_one_sample(layout: FileLayout) -> FileLayout:
    """Return the layout in which all the rows of an array are one sample. A plain file is then read whole."""
    rows = layout.count
    if not rows:
        return layout
    return replace(
        layout,
        count=1,
        stride=layout.stored_bytes,
        bounds=None,
        passed_over_bytes=layout.passed_over_bytes if layout.stream or layout.scattered else 0,
        record_bytes=rows * layout.record_bytes,
        decoded_bytes=rows * layout.decoded_bytes,
        shape=layout.shape if -1 in layout.shape else (rows, *layout.shape),
    )


def with_judged_axis(
    paths: Paths,
    layouts: Layouts,
    keys: DatasetKeys,
    labelled: Callable[[FileLayout], bool],
    whole: Callable[[FileLayout], FileLayout] = as_one_sample,
    unchanged: tuple[str, ...] = (),
) -> Layouts:
    """Return layouts of rows as they are or, where each file is plainly one sample, as `whole` changes them.

    `labelled` gives a layout's `FileArray.has_row_labels`. `unchanged` are attributes that `whole` leaves alone.
    """
    if keys.sample_axis is not None or (keys.num_samples_per_file or 1) > 1:
        return layouts
    files = np.linspace(0, len(layouts) - 1, min(len(layouts), _FILES_JUDGED)).astype(int).tolist()
    arrays = [
        FileArray(paths[file], (layout.count, *layout.shape), layout.dtype, labelled(layout))
        for file in files
        if (layout := layouts[file]).count
    ]
    judgement = judge(arrays)
    if not judgement.notes:
        return layouts

    def judged(layout: FileLayout) -> FileLayout:
        noted = replace(layout, notes=layout.notes + judgement.notes)
        return whole(noted) if judgement.whole else noted

    return layouts.mapped(judged, unchanged)
