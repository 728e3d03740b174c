import pytest

import dlio


@pytest.fixture(scope="session")
def result(tmp_path_factory):
    """Of a real run, with checkpoints and the monitor."""
    folder = tmp_path_factory.mktemp("run")
    keys = {f"{key}folder": str(folder / key) for key in ("dataset.data_", "checkpoint.checkpoint_", "output.")}
    keys |= {"dataset.num_files_train": 4, "dataset.num_samples_per_file": 16, "dataset.record_length_bytes": 4096}
    keys |= {"workflow.generate_data": True, "workflow.checkpoint": True, "monitor.frequency": 0.05}
    keys |= {"reader.batch_size": 4, "train.epochs": 2, "train.computation_time": 0.01, "dataset.index_cache": False}
    return dlio.run(dlio.load_workload(None, keys)).to_dict()
