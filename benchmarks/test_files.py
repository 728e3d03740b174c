"""A folder of any files, beside Python's own listing and reading."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.reading import check_linear_indexing, generate, shuffled_epoch
from benchmarks.test_formats import in_two_threads

BATCH = 64


@pytest.mark.parametrize("holds", [BATCH, 1], ids=["by_batch", "by_file"])
@pytest.mark.parametrize(("files", "size"), [(20_000, 8192), (6000, 262_144)], ids=["8KiB", "256KiB"])
def test_read_files(beside, files, size, holds):
    """A loader holds a whole batch. A peer that drops each file at once never leaves its core's own cache."""
    generate("data", format="files", num_files_train=files, record_length_bytes=size)
    ours = shuffled_epoch("data/train", BATCH)

    def peer():
        paths = sorted(Path("data/train").iterdir())

        def read(numbers):
            groups = (numbers[start : start + holds] for start in range(0, len(numbers), holds))
            return sum(len([paths[number].read_bytes() for number in group]) for group in groups)

        return in_two_threads(read, np.random.default_rng(0).permutation(files).reshape(2, -1).tolist())

    assert ours() == peer() == files
    beside(ours, "Path.read_bytes in two threads", peer, files, "samples")


def test_indexing_files_grows_linearly(benchmark, note):
    for folder, files in {"small": 5000, "large": 50_000}.items():
        generate(folder, format="files", num_files_train=files, record_length_bytes=64)
    check_linear_indexing(benchmark, note, "small/train", "large/train")
