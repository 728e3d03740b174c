"""Accounting for a folder's files takes time in proportion to their number."""

import time
from pathlib import Path

from dlio.dataset.listing import Wanted, list_files
from dlio.storage.file_system.backend import FileSystem


def seconds_to_list(folder, images):
    for number in range(images):
        stem = Path(folder, "val" if number % 10 == 0 else "train", f"class_{number % 7}", str(number))
        stem.parent.mkdir(parents=True, exist_ok=True)
        stem.with_suffix(".jpg").write_bytes(b"\xff\xd8\xff")
        stem.with_suffix(".txt").write_bytes(b"a caption")
    backend = FileSystem(str(folder))
    start = time.process_time()
    listing = list_files(backend, backend.catalog(lambda: None), Wanted())
    assert len(listing.paths) == images * 9 // 10
    return time.process_time() - start


def test_listing_grows_linearly(tmp_path):
    seconds_to_list(tmp_path / "warm", 100)
    assert seconds_to_list(tmp_path / "large", 50_000) < 15 * seconds_to_list(tmp_path / "small", 5_000)
