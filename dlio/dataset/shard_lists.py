"""Compares the shards that were found with the list that their format keeps of them."""

import functools
import os
from collections.abc import Callable, Iterator
from itertools import chain

from dlio._native.paths import Paths
from dlio.errors import UsageError
from dlio.formats.format import ShardList
from dlio.storage.backend import Backend


def _folders(place: str, files: set[str]) -> Iterator[str]:
    """Yield the folders of the files, and those above them as far as `place`, where a merged list may lie."""
    seen = set()
    for folder in sorted(set(map(os.path.dirname, files))):
        above = folder
        while above not in seen:
            seen.add(above)
            yield above
            if len(above) > len(place):
                above = os.path.dirname(above)


def check_shard_list(backend: Backend, shard_list: ShardList, paths: Paths, check: Callable[[], None]) -> None:
    """Refuse a folder that lacks a listed shard. One file or a glob is the user's own choice of shards."""
    if not backend.is_folder(backend.place):
        return
    files = set(map(backend.normalised, paths))
    for folder in _folders(backend.normalised(backend.place), files):
        check()
        list_path = os.path.join(folder, shard_list.name)
        found = backend.find(list_path)
        for names in shard_list.shards(found.data, list_path) if found else ():
            forms = [backend.normalised(os.path.join(folder, name)) for name in names]
            # A shard that exists and is not read is of another split, or beyond dataset.num_files_train.
            if files.isdisjoint(forms) and all(backend.size(path) is None for path in forms):
                raise UsageError(
                    f"{forms[-1]} is missing, and {list_path} lists it. "
                    "Restore it, or set dataset.data_folder to a glob of the shards to read."
                )


def unlisted_shards(backend: Backend, shard_list: ShardList, paths: Paths) -> list[int]:
    """Return the files that the list in their folder lacks, as an earlier and longer write leaves them."""

    @functools.lru_cache(1)
    def listed_in(folder: str) -> set[str]:
        list_path = os.path.join(folder, shard_list.name)
        found = backend.find(list_path)
        return set(chain.from_iterable(shard_list.shards(found.data, list_path))) if found else set()

    places = map(os.path.split, paths)
    return [file for file, (folder, name) in enumerate(places) if (names := listed_in(folder)) and name not in names]
