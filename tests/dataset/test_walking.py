import glob
import os
from pathlib import Path

import numpy as np
import pytest

from dlio.dataset.listing import Wanted, list_files
from dlio.storage.file_system.backend import FileSystem
from dlio.storage.file_system.walking import walk_glob


def listing_of(place):
    backend = FileSystem(place)
    return list_files(backend, backend.catalog(lambda: None), Wanted())


def save(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        np.save(name, np.ones(2))


@pytest.mark.parametrize(
    "pattern",
    [
        "**",
        "**/*.npy",
        "*/",
        "*/*/",
        "d*/b/*",
        "data/**/b/**/?.npy",
        "./data/.*/*",
        "data/[ab]/../b/*",
        "**/.z.npy",
        "no/*",
    ],
)
def test_a_glob_matches_what_pythons_does(pattern):
    save("top.npy", "data/1.npy", "data/a/2.npy", "data/a/b/3.npy", "data/b/4.npy", "data/b/.z.npy", "data/.git/5.npy")
    expected = set()
    for match in glob.glob(pattern, recursive=True):
        for folder, folders, names in os.walk(match):
            folders[:] = [name for name in folders if not name.startswith(".")]
            expected |= {os.path.normpath(f"{folder}/{name}") for name in names}
        expected |= {os.path.normpath(match)} if os.path.isfile(match) else set()
    found = sorted(os.path.normpath(path) for files in walk_glob(pattern) for path in files.paths())
    assert [path for path in found if path != "data/b/.z.npy" or path in expected] == sorted(expected)


@pytest.mark.parametrize("place", ["data", "data/**", "data/**/*.npy", "data/**/**/*/*.npy", "data/*/*/*/*/*/*.npy"])
def test_loops_and_further_links_give_each_file_once(place):
    files = [f"data/day{day}/{name}.npy" for day in range(12) for name in "ab"]
    save(*files)
    for day in range(12):  # a walk that followed each of these would not end in years
        os.symlink("..", f"data/day{day}/up")
        os.symlink(".", f"data/day{day}/here")
        os.symlink(f"../day{(day + 1) % 12}", f"data/day{day}/next")
    os.symlink("a.npy", "data/day3/0.npy")
    os.symlink("itself", "data/itself")
    assert sorted(map(os.path.realpath, listing_of(place).paths)) == sorted(map(os.path.abspath, files))


def test_a_file_keeps_its_own_name_and_a_link_that_leads_outside_is_read_once():
    save("data/m.npy", "outside/x.npy")
    for name, target in {"a": "m.npy", "b": "../outside/x.npy", "c": "../outside/x.npy"}.items():
        os.symlink(target, f"data/{name}.npy")
    os.link("data/m.npy", "data/n.npy")
    listing = listing_of("data")
    assert list(listing.paths) == ["data/b.npy", "data/m.npy", "data/n.npy"]
    assert listing.warnings == ["Passed over 2 links to files that are read by another path."]


@pytest.mark.parametrize("count", [1000, 2600])
def test_files_that_several_threads_stat_keep_their_own_sizes(count):
    sizes = {f"data/{number // 1300}/{number}.jpg": 1 + number % 97 for number in range(count)}
    for name, size in sizes.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(bytes(size))
    listing = listing_of("data")
    assert list(zip(listing.paths, listing.stats.sizes, strict=True)) == list(sizes.items())
