"""JSONL and text: one epoch through `dlio.Loader` beside Python and pyarrow on two threads, and the indexing."""

import gzip
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json
import pytest
import zstandard

import dlio

FILES = 4
DIFFERENT_ROWS = 2000
OPENERS = {".gz": partial(gzip.open, compresslevel=1), ".zst": zstandard.open}
# the files' suffix, what a line holds, dataset.key
CASES = {
    "jsonl-lines": (".jsonl", "text", None),
    "jsonl-string": (".jsonl", "text", "text"),
    "jsonl-tokens": (".jsonl", "tokens", "tokens"),
    "jsonl-gzip": (".jsonl.gz", "text", "text"),
    "jsonl-zstd": (".jsonl.zst", "text", "text"),
    "text": (".txt", "text", None),
}


def opened(path, mode):
    return OPENERS.get(Path(path).suffix, open)(path, mode, encoding="utf-8")


def write(folder, suffix, field, repeats):
    """Write lines of about 2 KB, and return the files and the count of their lines."""
    rng = np.random.default_rng(0)
    words = np.array([rng.bytes(rng.integers(1, 5)).hex() for _ in range(5000)] + ["naïve", '"so"', "end.\n"] * 30)
    lines = []
    for row in range(DIFFERENT_ROWS):
        tokens = rng.integers(0, 50_000, rng.integers(50, 600))
        value = tokens.tolist() if field == "tokens" else " ".join(words[tokens % len(words)].tolist())
        line = json.dumps({"id": row, field: value, "meta": {"source": "web", "score": 0.5}}, ensure_ascii=False)
        lines.append(value.replace("\n", "") if suffix == ".txt" else line)
    Path(folder).mkdir()
    paths = [f"{folder}/part-{number}{suffix}" for number in range(FILES)]
    with opened(paths[0], "wt") as file:
        file.write("\n".join([*lines, ""]) * repeats)
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    return paths, FILES * repeats * DIFFERENT_ROWS


def workload_of(folder, key, **dataset):
    reader = {"batch_size": 256, "read_threads": 2, "cache": "keep"}
    return dlio.load_workload(None, {"dataset": {"data_folder": folder, "key": key, **dataset}, "reader": reader})


def python_lines(paths, key):
    def read(path):
        with opened(path, "rt") as file:
            if path.endswith(".txt"):
                return sum(bool(line.rstrip("\n")) for line in file)
            return sum(bool(json.loads(line)) for line in file)

    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(read, paths))


def pyarrow_json(paths, key):
    """It converts only the field that is wanted."""
    options = None
    if key:
        schema = pa.schema({key: pa.string() if key == "text" else pa.list_(pa.int64())})
        options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    read = partial(pyarrow.json.read_json, read_options=pyarrow.json.ReadOptions(False), parse_options=options)
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(lambda path: len(read(path)), paths))


@pytest.mark.parametrize(
    ("case", "peer"),
    [(case, python_lines) for case in CASES] + [(case, pyarrow_json) for case in CASES if case != "text"],
)
def test_read(beside, case, peer):
    suffix, field, key = CASES[case]
    paths, samples = write("data", suffix, field, 25 if field == "text" and suffix in (".jsonl", ".txt") else 8)
    workload = workload_of("data", key)

    def ours():
        with dlio.Loader(workload) as loader:
            return sum(map(len, loader))

    assert ours() == peer(paths, key) == samples
    beside(ours, peer.__name__.replace("_", " "), partial(peer, paths, key), samples, "samples")


@pytest.mark.parametrize("case", ["jsonl-tokens", "text"])
def test_indexing_grows_linearly(benchmark, note, case):
    suffix, field, key = CASES[case]

    def index(folder):
        start = time.process_time()
        with dlio.Loader(workload_of(folder, key, index_cache=False)):
            return time.process_time() - start

    write("small", suffix, field, 1)
    write("large", suffix, field, 10)
    small = min(index("small") for _ in range(3))
    large = benchmark.pedantic(index, ("large",), rounds=3)
    note(f"{large / small:6.1f} times the CPU time at ten times the size", growth=large / small)
    assert large < 15 * small
