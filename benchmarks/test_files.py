"""A folder of any files, beside Python's own listing and reading."""

from pathlib import Path

import pytest

from benchmarks.reading import check_linear_indexing, generate, shuffled_epoch, shuffled_in_two_threads


@pytest.mark.parametrize(("files", "size"), [(20_000, 8192), (2000, 262_144)], ids=["8KiB", "256KiB"])
def test_read_files(beside, files, size):
    generate("data", format="files", num_files_train=files, record_length_bytes=size)
    ours = shuffled_epoch("data/train", 64)

    def peer():
        paths = sorted(Path("data/train").iterdir())
        return shuffled_in_two_threads(lambda number: paths[number].read_bytes(), len(paths))()

    assert ours() == peer() == files
    beside(ours, "Path.read_bytes in two threads", peer, files, "samples")


def test_indexing_files_grows_linearly(benchmark, note):
    for folder, files in {"small": 5000, "large": 50_000}.items():
        generate(folder, format="files", num_files_train=files, record_length_bytes=64)
    check_linear_indexing(benchmark, note, "small/train", "large/train")
