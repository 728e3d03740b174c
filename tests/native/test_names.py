"""The kernels that list folders and look at names, against plain Python."""

import os
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlio._native.folders import FOLDER, IRREGULAR, LINKED, FolderReader
from dlio._native.names import dealt_names, grouped, shard_numbers
from dlio._native.paths import ListedPaths, PathPacker
from dlio._native.sorting import sorted_order
from dlio.units import natural

PIECES = ["0", "07", "8", "9" * 17, "/", "_", "-", "_of_", "-of-", "_3_of_8", "_4_of_8", ".", ".h", "a", "é", "\udcff"]
PATHS = st.lists(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), min_size=1, max_size=30)


def partition(values):
    """Number values in the order in which they first come."""
    numbers = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def folder_of(path):
    return path[: path.rfind("/") + 1]


def template_of(path):
    stem, suffix = re.fullmatch(r"(.*?)(\.(?![0-9])[^.]*)?", os.path.basename(path)).groups("")
    return folder_of(path) + re.sub("[0-9]", "0", stem) + suffix


@given(PATHS, st.booleans())
def test_each_file_is_like_the_first_of_its_group(names, by_name):
    trait = template_of if by_name else folder_of
    firsts, groups = grouped(ListedPaths(names), by_name=by_name)
    assert [trait(names[file]) for file in firsts[groups]] == list(map(trait, names))
    assert firsts.tolist() == np.unique(groups, return_index=True)[1].tolist()


def test_numbered_files_make_few_groups():
    paths = ListedPaths(f"{number % 3}/x{number:05}.h{4 + number % 2}" for number in range(5000))
    assert [len(grouped(paths, by_name=by_name)[0]) for by_name in (False, True)] == [3, 6]


@given(PATHS)
def test_shards_are_numbered_as_a_regular_expression_has_it(names):
    series, in_folder, numbers, totals = shard_numbers(ListedPaths(names))
    matches = [re.search(r"(?<!\d)(\d{1,18})[-_]of[-_](\d{1,18})(?!\d)", os.path.basename(name)) for name in names]
    assert list(zip(numbers, totals, strict=True)) == [(int(x[1]), int(x[2])) if x else (0, -1) for x in matches]
    wanted = [match and (match.string[: match.start()], match[2]) for match in matches]
    assert partition(series) == partition(wanted)
    assert partition(in_folder) == partition(x and (x, folder_of(name)) for x, name in zip(wanted, names, strict=True))


@given(PATHS, st.integers(1, 3))
def test_a_dealt_series_differs_only_in_its_numbers(names, count):
    for paths in (names[:count], [f"{number}/{names[0]}".replace("3", "1" * number) for number in range(1, 4)]):
        own_names = list(map(os.path.basename, paths))
        hashes = dealt_names(ListedPaths(paths))
        assert (hashes is not None) == (len({re.sub(r"_\d+_of_(?=\d)", "/", name) for name in own_names}) == 1)
        assert hashes is None or partition(hashes) == partition(own_names)


def test_many_paths_with_long_numbers_sort_as_python_sorts_them():
    rng = np.random.default_rng(0)
    pieces = [*PIECES, "1" * 253, "1" * 254, "2" * 300, "٣", "folder/"]
    names = ["".join(pieces[at] for at in rng.integers(len(pieces), size=rng.integers(6))) for _ in range(5000)]
    paths = ListedPaths(names)
    for naturally, key in ((False, str), (True, natural)):
        wanted = sorted(range(len(names)), key=lambda file: key(names[file]))
        assert sorted_order(paths, naturally=naturally).tolist() == wanted


def flags_of(entry):
    kind = FOLDER if os.path.isdir(entry) else 0 if os.path.isfile(entry) else IRREGULAR
    return kind | (LINKED if entry.is_symlink() else 0)


def test_a_folder_is_listed_and_described_as_python_does_it():
    os.makedirs("data/inner")
    for number in range(1500):
        Path("data", f"{'é' * (number % 120)}\udcff{number}").write_bytes(bytes(number % 7))
    os.mkfifo("data/..pipe")
    for name, target in {"up": "..", "file": "\udcff0", "nowhere": "gone", "loop": "loop"}.items():
        os.symlink(target, f"data/{name}")
    packer = PathPacker()
    flags = b""
    with closing(FolderReader("data")) as reader:
        for names, their_flags in reader:
            packer.add_names("data/", names)
            flags += their_flags
    paths = packer.finish()
    assert dict(zip(paths, flags, strict=True)) == {entry.path: flags_of(entry) for entry in os.scandir("data")}
    sizes = paths.sizes(np.arange(len(paths))).clip(-1)
    assert sizes.tolist() == [os.path.getsize(path) if os.path.exists(path) else -1 for path in paths]
    with pytest.raises(NotADirectoryError):
        FolderReader("data/file")
