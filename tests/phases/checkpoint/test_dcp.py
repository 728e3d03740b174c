"""`checkpoint.writer=dcp`, with PyTorch's own reader as the oracle."""

import json
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlio
from dlio.errors import DlioError, UsageError
from dlio.meters.checkpoints import CheckpointStats, TransferStats
from dlio.meters.timeline import RankTimeline
from dlio.phases.checkpoint.dcp_layout import DcpLayout
from dlio.phases.checkpoint.layout import CheckpointLayout
from dlio.phases.checkpoint.record import CheckpointRecord
from dlio.results.checkpoints import checkpoint_section, checkpoint_warnings
from tests.phases.checkpoint.support import PARAMETERS, RECORD, SMALL, alone, contents, keys_for, plain, step, words
from tests.support import answer, error_of, flip, generate

pytestmark = [pytest.mark.timeout(200), pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

FOLDER = Path("checkpoints", step(1))
MODELS = [SMALL, plain(5), SMALL | {"model.optimization_groups": [100, 7]}, SMALL | {"model.layer_parameters": [9, 0]}]


def assert_pytorch_loads(folder):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder, "whole.pt")
    tensors = {name: value for name, value in torch.load("whole.pt").items() if torch.is_tensor(value)}
    assert sum(tensor.nbytes for tensor in tensors.values()) == 14 * PARAMETERS
    record = CheckpointRecord.decode((folder / RECORD).read_bytes(), RECORD)
    for name, tensor in tensors.items():
        payload = record.payload("dcp", int(name.rpartition("_")[2]))
        assert payload.first_wrong(tensor.view(torch.uint8).numpy(), 0) is None


@given(st.sampled_from(MODELS), st.integers(1, 70), st.integers(1, 70))
def test_any_ranks_write_and_restore_the_whole_model(model, writers, readers):
    workload = dlio.load_workload(None, keys_for(1, 1, model, writer="dcp"))
    whole = CheckpointLayout(workload, 1).whole_bytes()
    writing = DcpLayout(workload, writers)
    files = writing.files(range(writers))
    assert files == {shard.name: shard.size for rank in range(writers) for shard in writing.shards(rank)}
    assert sum(files.values()) == writing.written_bytes() == whole
    record = CheckpointRecord("", "dcp", 0, True, 0.0, files)
    reading = DcpLayout(workload, readers)
    assert reading.fits(record)
    taken = dict.fromkeys(files, 0)
    for rank in range(readers):
        for shard in reading.sources(record, rank):
            taken[shard.name] += shard.size
    assert taken == files


@pytest.mark.parametrize("odirect", [False, True])
@pytest.mark.usefixtures("direct_reads")
def test_pytorch_loads_what_one_rank_writes(odirect):
    for _ in range(2):  # The second run has to know the first one's files as its own.
        result = alone(1, 1, writer="dcp", odirect=odirect)
    section = result["checkpoint"]
    assert (section["bytes_written"], section["bytes_read"]) == (14 * PARAMETERS, 14 * PARAMETERS)
    assert section["cached_percent"] == 0
    assert section["fsync_seconds"]["max"] > 0
    assert not result["warnings"]
    assert contents(FOLDER) == [RECORD, ".metadata", "__0_0.distcp"]
    assert_pytorch_loads(FOLDER)


def test_what_other_ranks_read_again_counts_as_from_memory():
    part = TransferStats("a", 5 << 20, 1, 0, 5 << 20, requested_bytes=10 << 20)
    ranks = [SimpleNamespace(checkpointing=CheckpointStats(reads=[part]), epochs=[], timeline=RankTimeline())] * 3
    workload = dlio.load_workload()
    section = checkpoint_section(workload.checkpoint, ranks, trains=False)
    assert (section.bytes_read, section.read_request_bytes, section.cached_percent) == (15 << 20, 30 << 20, 50)
    amplified, cached = checkpoint_warnings(workload.checkpoint, workload.storage, section)
    assert "2.0 times their size" in amplified
    assert "read them again" in cached


def test_a_restore_on_other_numbers_of_ranks():
    assert answer("run", *words(keys_for(1, 1, writer="dcp")), ranks=2)["checkpoint"]["bytes_read"] == 14 * PARAMETERS
    assert contents(FOLDER) == [RECORD, ".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert_pytorch_loads(FOLDER)
    section = alone(0, 1, writer="dcp")["checkpoint"]
    assert section["read_request_bytes"] > section["bytes_read"] == 14 * PARAMETERS
    alone(1, 0, writer="dcp")  # It replaces the two ranks' files.
    assert contents(FOLDER) == [RECORD, ".metadata", "__0_0.distcp"]


@pytest.mark.slow
def test_more_ranks_restore_and_one_that_finds_damage_stops_all():
    answer("run", *words(keys_for(1, 0, writer="dcp")), ranks=2)
    restoring = words(keys_for(0, 1, writer="dcp"))
    section = answer("run", *restoring, ranks=3)["checkpoint"]
    assert section["bytes_read"] == 14 * PARAMETERS
    assert section["read_request_bytes"] > 1.9 * section["bytes_read"]  # Each half is read by two of the three.
    os.truncate(FOLDER / "__1_0.distcp", 100_000)
    assert "__1_0.distcp is truncated or corrupt" in error_of("run", *restoring, ranks=3, status=1)


@pytest.mark.slow
def test_background_writes_beside_a_real_step_on_two_ranks():
    generate("npy", 2, 8, 512)
    keys = {"workflow.checkpoint": True, "train.epochs": 2, "train.compute": "model", "model.name": "sensor_net"}
    keys |= plain(3) | {"checkpoint.writer": "dcp", "checkpoint.asynchronous": True}
    section = answer("run", *words(keys), "checkpoint.num_checkpoints_read=1", ranks=2)["checkpoint"]
    assert (section["count"], section["bytes_read"]) == (2, 3)


def test_a_wrong_byte_is_named_with_its_file_and_tensor():
    alone(1, 0, plain(100_000), writer="dcp")
    flip(FOLDER / "__0_0.distcp", 50_000)
    with pytest.raises(DlioError, match=r"__0_0\.distcp is truncated or corrupt: at offset \d+ of dlio_tensor_0"):
        alone(0, 1, plain(100_000), writer="dcp")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("content", [b"", b"not a pickle", pickle.dumps([]), pickle.dumps(MakesAFolder())])
def test_damaged_metadata_is_named_and_runs_no_code(content):
    alone(1, 0, writer="dcp")
    (FOLDER / ".metadata").write_bytes(content)
    with pytest.raises(DlioError, match=r"\.metadata is truncated or corrupt"):
        alone(0, 1, writer="dcp")
    assert not Path("made").exists()


def test_metadata_that_calls_a_tensor_an_object_is_refused():
    from torch.distributed.checkpoint.metadata import BytesStorageMetadata

    alone(1, 0, writer="dcp")
    path = FOLDER / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.state_dict_metadata["dlio_tensor_0"] = BytesStorageMetadata()
    path.write_bytes(pickle.dumps(metadata))
    with pytest.raises(DlioError, match=r"\.metadata is truncated or corrupt: it says that dlio_tensor_0 is no tensor"):
        alone(0, 1, writer="dcp")


def test_another_model_is_not_restored():
    alone(1, 0, writer="dcp")
    with pytest.raises(UsageError, match="Use the model and the writer that wrote it"):
        alone(0, 1, plain(1000), writer="dcp")


def test_in_a_bucket(bucket):
    keys = keys_for(2, 1, writer="dcp", checkpoint_folder=f"{bucket.url}/c", keep_last=1) | bucket.keys()
    assert dlio.run(dlio.load_workload(None, keys)).to_dict()["checkpoint"]["bytes_read"] == 14 * PARAMETERS
    FOLDER.mkdir(parents=True)
    assert not bucket.sizes(f"c/{step(1)}")
    for name, data in bucket.tree(f"c/{step(2)}/").items():
        (FOLDER / name).write_bytes(data)
    assert json.loads((FOLDER / RECORD).read_text())["writer"] == "dcp"
    assert_pytorch_loads(FOLDER)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"mode": "subset"}, "has no checkpoint.mode=subset"), ({"recovery_rank_shift": True}, "decides which files")],
)
def test_what_pytorch_cannot_do_is_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        alone(1, 1, writer="dcp", **keys)
