"""A checkpoint that one run is restoring is neither removed nor replaced by another."""

from contextlib import ExitStack, closing

import pytest

import dlio
from dlio.cluster import Cluster
from dlio.phases.checkpoint import checkpointer
from dlio.phases.checkpoint.leases import holding
from dlio.phases.checkpoint.store import CheckpointStore
from tests.phases.checkpoint.support import keys_for, plain, step


@pytest.fixture(params=["folder", "folder, no model", "bucket"])
def workload(request):
    place = {}
    if request.param == "bucket":
        bucket = request.getfixturevalue("bucket")
        place = {"checkpoint.checkpoint_folder": f"{bucket.url}/c"} | bucket.keys()
    model = {} if "no model" in request.param else plain(1000)
    return lambda *counts, **keys: dlio.load_workload(None, keys_for(*counts, model=model, **keys) | place)


def test_a_checkpoint_is_not_replaced_during_its_restore(workload, monkeypatch):
    restore = checkpointer.restore

    def with_another_run(*arguments):
        with pytest.raises(dlio.DlioError, match=f"cannot replace .*{step(1)}: .* is reading it"):
            dlio.run(workload(1))
        return restore(*arguments)

    dlio.run(workload(1))
    monkeypatch.setattr(checkpointer, "restore", with_another_run)
    assert dlio.run(workload(0, 1)).to_dict()["checkpoint"]["bytes_read"] > 0
    assert dlio.run(workload(1)).to_dict()["status"] == "ok"


def test_keep_last_spares_a_checkpoint_that_is_being_restored(workload, monkeypatch):
    with closing(CheckpointStore(workload(0, 1))) as store, ExitStack() as stack:

        def begin_to_restore(_):
            stack.enter_context(holding(store, [store.record(step(1))], Cluster()))

        monkeypatch.setattr(checkpointer.Checkpointer, "_pause", begin_to_restore)
        result = dlio.run(workload(3, keep_last=1)).to_dict()
        assert store.publisher.names() == [step(1), step(3)]
    assert f"{step(1)} is kept, despite checkpoint.keep_last" in str(result["warnings"])


def test_a_restore_needs_no_right_to_write(bucket, proxy):
    place = {"checkpoint.checkpoint_folder": f"{bucket.url}/c"} | bucket.keys(proxy.endpoint)
    dlio.run(dlio.load_workload(None, keys_for(1, model=plain(1000)) | place))
    proxy.fail("deny", "^(PUT|POST|DELETE)")
    result = dlio.run(dlio.load_workload(None, keys_for(0, 1, model=plain(1000)) | place)).to_dict()
    assert result["checkpoint"]["bytes_read"] == 1000
