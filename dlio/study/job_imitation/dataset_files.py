"""Finds the dataset among all the files that a job read, and the part of it that the job evaluated on."""

import functools
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio.errors import UsageError
from dlio.formats.split_names import SPLIT_WORDS, TRAIN, canonical
from dlio.study.job_imitation.loop import RankLoop, are_aside
from dlio.study.job_imitation.scanning import Mask
from dlio.study.job_imitation.usage import Usage
from dlio.traces.checkpoint_files import WEIGHTS
from dlio.traces.model import JobTrace, Role
from dlio.units import format_bytes, plural
from dlio.workload.keys.dataset import FORMAT_TRAITS

_MODEL_NAME = re.compile(r"(?<![a-z])(model|weights|ckpt|checkpoints?|optim[a-z]*|tokenizer|vocab)(?![a-z])", re.I)
_OF_MODELS = (*WEIGHTS, ".bin", ".json", ".model")
_INDEXES = (".idx", ".index")
_IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?![a-z])", re.I)

_MANY_FILES = 8
_LEAST_BYTES = 64 << 10  # A dataset has at least so many bytes, or many files.
_MOST_STRAYS = 16
_COPIED = 0.8  # Files that a job wrote and then read are copies if they hold this share of what it read before.
_MOST_NAMES_JUDGED = 4096  # No model has more files.
# What a kind of file counts for beside its bytes, if it may well be something else than the dataset.
_IF_WRITTEN = 0.05
_IF_BEFORE_TRAINING = 1e-3
_IF_WEIGHTS = 1e-6


class DatasetFiles(NamedTuple):
    training: Mask
    evaluation: Mask
    format: str | None  # by the files' names
    is_compressed: bool
    is_mapped: bool  # whether it is read through memory maps, which no trace sees into
    subfolders: int


@functools.lru_cache(maxsize=4096)
def _without_numbers(suffix: str) -> str:
    """Make the suffixes of numbered parts alike, as in `data.0001`, or Zarr's `0.3.1`."""
    suffix = suffix.lower()
    return suffix if suffix[1:2].isalpha() and len(suffix) < 24 else ""


def suffix_of(path: str) -> str:
    name = path.rpartition("/")[2]
    if "tfrec" in name:
        return ".tfrecord"
    stem, dot, last = name.rpartition(".")
    suffix = _without_numbers(dot + last) if stem else ""
    return suffix_of(stem) + suffix if suffix in _COMPRESSED and len(stem) < 256 else suffix


def _format_of(suffix: str) -> str | None:
    """`.bin` may be anything."""
    found = (name for name, traits in FORMAT_TRAITS.items() if traits.names and re.search(traits.names, f"x{suffix}"))
    return None if suffix == ".bin" else next(found, None)


def _kinds(paths: Sequence[str], candidates: Ints) -> dict[str, Ints]:
    """Return the files with each suffix, apart from those of a model and indexes. All images are of one kind."""
    numbers: dict[str, int] = {}
    suffixes = (suffix_of(paths[file]) for file in candidates)
    named = (".jpg" if suffix in _IMAGES else suffix for suffix in suffixes)
    codes = np.fromiter((numbers.setdefault(suffix, len(numbers)) for suffix in named), np.int32, len(candidates))
    parts = np.split(candidates[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes))[:-1])
    kinds = {}
    for suffix, files in zip(numbers, parts, strict=False):
        if suffix in _OF_MODELS and len(files) <= _MOST_NAMES_JUDGED:
            files = files[[not _MODEL_NAME.search(os.path.basename(paths[file])) for file in files]]
        if len(files) and suffix not in _INDEXES:
            kinds[suffix] = files
    return kinds


def _main_kind(kinds: dict[str, Ints], amounts: Ints, usage: Usage, loops: dict[int, RankLoop]) -> str | None:
    large = [kind for kind, files in kinds.items() if len(files) >= _MANY_FILES or amounts[files].sum() >= _LEAST_BYTES]
    if not large:
        return None
    most = max(kinds.values(), key=len)
    if loops:
        training_ns = min(int(loop.pass_start_ns.min()) for loop in loops.values())
    else:
        training_ns = int(usage.first_read_ns[most].min()) if len(most) >= _MANY_FILES else 0

    early = {
        kind
        for kind in large
        if usage.last_read_ns[kinds[kind]].max() < training_ns and (loops or len(kinds[kind]) <= 2)
    }
    if len(early) == len(large):  # The training reads nothing, unless through maps that it made beforehand.
        early = {kind for kind in early if not usage.is_mapped[kinds[kind]].any()}

    def score(kind: str) -> float:
        files = kinds[kind]
        weight = _IF_BEFORE_TRAINING if kind in early else 1
        weight *= _IF_WEIGHTS if kind in WEIGHTS and len(files) <= 2 else 1
        return weight * float(np.dot(amounts[files], np.where(usage.is_written[files], _IF_WRITTEN, 1)))

    return max(large, key=score)


def _common_folder(paths: Sequence[str], files: Ints) -> str:
    """Return the folder that holds all the files, with a slash at its end."""
    first: str = min(paths[file] for file in files)
    last: str = max(paths[file] for file in files)
    end = first.rfind("/") + 1
    while not last.startswith(first[:end]):
        end = first.rfind("/", 0, end - 1) + 1
    return first[:end]


def _without_strays(paths: Sequence[str], files: Ints, amounts: Ints) -> Ints:
    """Leave out a few small files elsewhere that only have the dataset's suffix, such as settings."""
    by_size = files[np.argsort(amounts[files], kind="stable")]
    small = np.searchsorted(np.cumsum(amounts[by_size]), 0.01 * amounts[files].sum())
    folder = _common_folder(paths, by_size[small:])
    inside = np.fromiter((paths[file].startswith(folder) for file in files), np.bool_, len(files))
    is_split = [bool(_SPLIT.search(paths[file][len(os.path.dirname(folder[:-1])) :])) for file in files[~inside][:99]]
    return files[inside] if len(is_split) <= _MOST_STRAYS and not any(is_split) else files


def _without_originals(files: Ints, usage: Usage) -> Ints:
    """A job that first copies its dataset, as to a local disk, trains on the copies."""
    copies = files[usage.is_written[files]]
    originals = files[~usage.is_written[files]]
    if not len(copies) or not len(originals):
        return files
    are_earlier = usage.last_read_ns[originals].max() < usage.first_read_ns[copies].min()
    return copies if are_earlier and usage.extent[copies].sum() >= _COPIED * usage.extent[originals].sum() else files


def _companions(paths: Sequence[str], main: Ints, others: list[Ints], usage: Usage) -> list[Ints]:
    """Return the files of other kinds that are read along with many samples, such as labels and masks."""
    near = os.path.dirname(os.path.dirname(_common_folder(paths, main)[:-1]))
    middle_ns = np.median(usage.first_read_ns[main])
    found = []
    for files in others:
        is_along = usage.first_read_ns[files].min() <= middle_ns <= usage.last_read_ns[files].max()
        if is_along and len(files) >= max(_MANY_FILES, len(main) / 4):
            found.append(files[[paths[file].startswith(near) for file in files]])
    return found


def _evaluated(paths: Sequence[str], files: Ints, usage: Usage, loops: dict[int, RankLoop]) -> Mask:
    """Return which of the files an evaluation read: by the loader that read them, or else by their names."""
    firsts = usage.first_read_ns[files]
    if loops:
        aside = are_aside(loops, usage.last_read_ns[files])
        if aside.any() and not aside.all():
            # A trial of the evaluation may come first, and read beyond the few steps that it takes.
            began_ns = min(loop.training_began_ns for loop in loops.values())
            return aside & (are_aside(loops, firsts) | (firsts < began_ns))
    start = len(_common_folder(paths, files))
    words = (_SPLIT.search(paths[file], start) for file in files)
    named = np.fromiter((bool(word and canonical(word[0]) != TRAIN) for word in words), np.bool_, len(files))
    if named.all() or not named.any():
        return np.zeros(len(files), np.bool_)
    # A class may have such a name too, but its files are read among the others.
    lasts = usage.last_read_ns[files]
    among = (lasts[~named] > lasts[named].min()) & (lasts[~named] < lasts[named].max())
    return named if among.mean() < 0.2 else np.zeros(len(files), np.bool_)


def find_dataset(trace: JobTrace, usage: Usage, loops: dict[int, RankLoop]) -> DatasetFiles:
    paths = trace.files.paths
    amounts = np.maximum(usage.bytes_read, usage.extent * usage.is_mapped)
    candidates = np.flatnonzero((amounts > 0) & (trace.files.role == Role.DATA))
    kinds = _kinds(paths, candidates)
    kind = _main_kind(kinds, amounts, usage, loops)
    if kind is None:
        read = f"{format_bytes(amounts[candidates].sum())} from {plural(len(candidates), 'file')}"
        raise UsageError(
            f"the trace has no dataset in it. Apart from programs and the system's files, the job read {read}"
            f"{', which are too few or belong to a model' if len(candidates) else ''}. {' '.join(trace.notes)}".strip()
        )
    main = _without_strays(paths, _without_originals(kinds.pop(kind), usage), amounts)
    files = np.concatenate([main, *_companions(paths, main, list(kinds.values()), usage)])
    evaluated = _evaluated(paths, files, usage, loops)
    training = np.zeros(len(paths), np.bool_)
    evaluation = np.zeros(len(paths), np.bool_)
    training[files[~evaluated]] = True
    evaluation[files[evaluated]] = True
    suffixes: Counter[str] = Counter()
    for file in main[:: 1 + len(main) // _MOST_NAMES_JUDGED]:
        suffixes[suffix_of(paths[file])] += int(amounts[file])
    suffix = suffixes.most_common(1)[0][0]
    return DatasetFiles(
        training=training,
        evaluation=evaluation,
        format=_format_of(suffix),
        is_compressed=suffix.endswith((*_COMPRESSED, ".tgz")),
        is_mapped=bool(usage.bytes_read[main].sum() < amounts[main].sum() / 2),
        subfolders=len({hash(paths[file].rpartition("/")[0]) for file in files[~evaluated]}),
    )
