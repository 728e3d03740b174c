"""Under a bandwidth limit the answer is known, and `dlio capacity` must come within one accelerator a rank of it."""

import pytest

from tests.support import answer

BATCH = 4
SAMPLE_BYTES = 32_768
AU = 0.9
MOST_SECONDS = 280  # Parquet's row groups make its trials long
CASES = [
    *(
        (name, access, 1, known)
        for name, access in [("tfrecord", "stream"), ("hdf5", "indexed")]
        for known in (3, 12, 40)
    ),
    ("tfrecord", "indexed", 1, 12),
    ("hdf5", "stream", 1, 12),
    ("npz", "indexed", 1, 12),
    ("parquet", "stream", 1, 12),
    ("webdataset", "stream", 1, 12),
    *((name, access, 2, known) for name, access, known in [("tfrecord", "stream", 6), ("hdf5", "indexed", 20)]),
]


@pytest.mark.parametrize(("name", "access", "ranks", "known"), CASES)
def test_capacity(benchmark, note, name, access, ranks, known):
    """The answer is known only while the limit is far below what the machine can do, so 40 take a longer step."""
    step_seconds = 0.01 if ranks * known < 40 else 0.02
    keys = {
        "workflow.generate_data": True,
        "dataset.format": name,
        "dataset.num_files_train": 256,
        "dataset.num_samples_per_file": 128,
        "dataset.record_length_bytes": SAMPLE_BYTES,
        "reader.access": access,
        "reader.batch_size": BATCH,
        "reader.sample_shuffle": "seed",
        "train.computation_time": step_seconds,
        "storage.bandwidth_limit": round((known + 0.5) * AU * BATCH * SAMPLE_BYTES / step_seconds),
    }
    words = [f"{key}={value}" for key, value in keys.items()]
    found = benchmark.pedantic(answer, ("capacity", *words), {"ranks": ranks, "timeout": MOST_SECONDS})
    count = found["accelerators"]
    trials = len(found["trials"])
    note(f"{count:12} of {ranks * known} accelerators, in {trials} trials", accelerators=count, trials=trials)
    assert abs(count - ranks * known) <= ranks
    assert (found["bound"], found["confirmed"], trials <= 12) == ("storage", True, True)
