"""Which samples a rank reads in an epoch, and in which order. Nothing is stored for each sample."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio._native.order import permute
from dlio._native.prng import derive
from dlio.formats.base import Index
from dlio.storage.catalog import FILES_AT_ONCE
from dlio.workload.loader_settings import LoaderSettings


class ShuffleSeeds(NamedTuple):
    """The keys of an epoch's two shuffles. None is no shuffle."""

    files: int | None
    samples: int | None

    @classmethod
    def of(cls, settings: LoaderSettings, epoch: int, random_seed: int) -> "ShuffleSeeds":
        """`random_seed` serves the shuffles that are `random`. It is drawn once, for all ranks."""

        def key(mode: str, use: str) -> int | None:
            if mode == "random":
                return derive(random_seed, use, epoch)
            turn = epoch if settings.train.seed_change_epoch else 0
            return derive(settings.train.seed, use, turn) if mode == "seed" else None

        return cls(key(settings.reader.file_shuffle, "files"), key(settings.reader.sample_shuffle, "samples"))


def deals_files(settings: LoaderSettings, ranks: int) -> bool:
    """Return whether ranks get whole files, and not samples. The access and the count of files must be known."""
    if settings.reader.file_access in ("multi", "shared"):
        return settings.reader.file_access == "multi"
    return settings.reader.access == "stream" and (settings.dataset.num_files_train or 0) >= ranks


def _even_split(count: int, ranks: int) -> Ints:
    """Return each rank's part of `count`. The first ranks get one more where it does not divide."""
    parts: Ints = count // ranks + (np.arange(ranks) < count % ranks)
    return parts


def dealt(settings: LoaderSettings, files: int, count_each: int, ranks: int) -> Ints:
    """Return how many samples each rank is dealt, from files of equal counts."""
    if deals_files(settings, ranks):
        return _even_split(files, ranks) * count_each
    return _even_split(files * count_each, ranks)


def _step_samples(settings: LoaderSettings) -> int:
    return settings.reader.batch_size * settings.train.accelerators_per_rank


def steps_for(settings: LoaderSettings, samples: int) -> int:
    """Return the steps in which one rank takes so many samples."""
    return -(-samples // _step_samples(settings))


def delivered(settings: LoaderSettings, sizes: Ints) -> Ints:
    """Return how many of the samples that each rank is dealt reach its steps."""
    batch = _step_samples(settings)
    most_steps = settings.train.total_training_steps
    if settings.reader.drop_last:
        sizes = np.full_like(sizes, sizes.min() // batch * batch)
    return np.minimum(sizes, min(most_steps * batch, 2**62)) if most_steps else sizes


class Sampler:
    """One rank's samples in one epoch.

    The files are put in the epoch's order. `multi` takes every `ranks`th of them and all their samples. `shared` takes
    all of them, and one slice of the sequence of their samples; `indexed` shuffles that sequence before it is sliced.
    """

    def __init__(self, index: Index, settings: LoaderSettings, keys: ShuffleSeeds, rank: int, ranks: int) -> None:
        self._index = index
        self._keys = keys
        files = index.listed_files
        # The files that hold samples may be far fewer than those that were counted, as the arrays of Zarr are.
        multi = deals_files(settings, ranks) and not files < ranks <= len(index.paths)
        self._places = range(rank, files, ranks) if multi else range(files)  # of our files, in the epoch's order
        if index.count_each is not None:
            sizes = dealt(settings, files, index.count_each, ranks)
        else:
            by_files = self._count_samples(ranks)
            sizes = by_files if multi else dealt(settings, index.samples, 1, ranks)
        self._first = 0 if multi else int(sizes[:rank].sum())
        self.dealt = int(sizes[rank])
        self._skipped = settings.train.skipped_samples % max(self.dealt, 1)
        self._sequence = self.dealt if multi else index.samples
        self.sizes = delivered(settings, sizes)  # of every rank
        self.size = int(self.sizes[rank])
        self.shuffle_key = None if keys.samples is None else derive(keys.samples, rank)  # for this rank alone
        self._sequence_key = self.shuffle_key if multi else keys.samples

    def _count_samples(self, ranks: int) -> Ints:
        """Note where each of our files starts in our sequence. Return what each rank would get by whole files."""
        files = self._index.listed_files
        by_files = np.zeros(ranks, np.int64)
        self._starts = np.zeros(len(self._places) + 1, np.int64)
        step = ranks * max(1, FILES_AT_ONCE // ranks)
        for first in range(0, files, step):
            counts = self._index.counts[self._shuffled(np.arange(first, min(first + step, files)))]
            by_files += np.pad(counts, (0, -len(counts) % ranks)).reshape(-1, ranks).sum(axis=0)
            ours = counts[self._places.start :: self._places.step]
            self._starts[1 + first // self._places.step :][: len(ours)] = ours
        np.cumsum(self._starts, out=self._starts)
        return by_files

    def _shuffled(self, places: Ints) -> Ints:
        return places if self._keys.files is None else permute(places, self._index.listed_files, self._keys.files)

    def _files(self, numbers: Ints) -> Ints:
        return self._shuffled(self._places.start + numbers * self._places.step)

    def _start_of(self, numbers: Ints) -> Ints:
        return self._starts[numbers] if self._index.count_each is None else numbers * self._index.count_each

    def _number_at(self, positions: Ints) -> Ints:
        if self._index.count_each is None:
            return np.searchsorted(self._starts, positions, "right") - 1
        return positions // self._index.count_each

    def ids(self, start: int, stop: int) -> Ints:
        """Return the ids at these positions of `indexed` order."""
        positions = np.arange(self._first + start, self._first + stop)
        if self._skipped:
            positions = self._first + (positions - self._first + self._skipped) % self.dealt
        if self._sequence_key is not None:
            positions = permute(positions, self._sequence, self._sequence_key)
        if self._keys.files is None and self._places.step == 1:
            return positions
        numbers = self._number_at(positions)
        return self._index.first_ids(self._files(numbers)) + positions - self._start_of(numbers)

    def runs(self) -> Iterator[Ints]:
        """Yield tables of (file, first id, end id): what `stream` reads of each file, in order."""
        if not self.dealt:
            return
        begin = self._first
        end = self._first + self.dealt
        first, turn, last = self._number_at(np.array([begin, begin + self._skipped, end - 1])).tolist()
        count = last + 1 - first
        for done in range(0, count, FILES_AT_ONCE):
            numbers = first + (turn - first + np.arange(done, min(done + FILES_AT_ONCE, count))) % count
            files = self._files(numbers)
            starts = self._start_of(numbers)
            shift = self._index.first_ids(files) - starts
            ends = np.minimum(starts + self._index.counts[files], end)
            runs = np.column_stack((files, np.maximum(starts, begin) + shift, ends + shift))
            yield runs[runs[:, 2] > runs[:, 1]]
