"""Files that are compressed whole, read by fewer threads than there are files, and by more."""

import re
from pathlib import Path

import numpy as np
import pytest
import zstandard

import dlio
from tests.support import assert_samples, flip, generate, load, run


@pytest.fixture
def lines():
    """Three files, each of which takes two reads and many jobs."""
    rng = np.random.default_rng(0)
    rows = rng.integers(ord("0"), ord("z"), (3, 800, 2000), np.uint8)
    Path("data").mkdir()
    for number, of_file in enumerate(rows):
        text = b"".join(row.tobytes() + b"\n" for row in of_file)
        Path(f"data/{number}.txt.zst").write_bytes(zstandard.ZstdCompressor(1, write_checksum=True).compress(text))
    return rows.reshape(-1, 2000)


@pytest.mark.parametrize(
    "threads",
    [{"read_threads": 1}, {"read_threads": 3}, {"read_threads": 5}, {"read_threads": 2, "computation_threads": 3}],
    ids=str,
)
def test_each_byte_is_read_once_and_the_order_is_the_same(lines, threads, engine):
    reader = {"batch_size": 10, "interleave_files": 3}
    sections = {"reader": reader | threads, "storage": {"engine": engine}}
    loaded = load(**sections)
    assert_samples(loaded, lines)
    assert list(loaded) == list(load(reader=reader))
    assert run(**sections)["io"]["bytes_read"] == sum(path.stat().st_size for path in Path("data").iterdir())


def test_damage_ends_the_epoch_while_later_jobs_wait_for_the_file(engine):
    path = generate("text", 2, 800, 2000, compression="zstd")[1]  # The indexing of generated files reads none whole.
    flip(path, path.stat().st_size // 4)
    with pytest.raises(dlio.DlioError, match=re.escape(f"{path} is truncated or corrupt")):
        load(reader={"batch_size": 10, "read_threads": 2}, storage={"engine": engine})
