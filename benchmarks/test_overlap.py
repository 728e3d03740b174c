"""With reading slowed to the time of a step, overlapping the two should about halve a run."""

import pytest

import dlio

STEP_SECONDS = 0.01
BATCH = 4
SAMPLE_BYTES = 65_536
SLOWED = {
    "tfrecord": {"bandwidth_limit": BATCH * SAMPLE_BYTES / STEP_SECONDS},
    "hdf5": {"added_latency": STEP_SECONDS / BATCH},
}


@pytest.mark.parametrize("name", SLOWED)
@pytest.mark.parametrize("compute", ["sleep", "busy"])
def test_overlap(benchmark, note, compute, name):
    keys = {
        "workflow.generate_data": True,
        "dataset": {"format": name, "num_samples_per_file": 50, "record_length_bytes": SAMPLE_BYTES},
        "reader": {"batch_size": BATCH, "cache": "keep"},
        "storage": SLOWED[name],
        "train": {"compute": compute, "computation_time": STEP_SECONDS},
    }

    def seconds(overlap):
        return dlio.run(dlio.load_workload(None, keys | {"train.overlap": overlap})).to_dict()["train"]["seconds"]

    in_turn = seconds(False)
    overlapped = benchmark.pedantic(seconds, (True,))
    note(f"{overlapped / in_turn:12.2f} of the time in turn", overlapped=overlapped, in_turn=in_turn)
    assert overlapped <= 0.6 * in_turn
