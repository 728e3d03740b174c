"""A Delta table is the files that its log holds."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlio
from tests.support import load

LOG = Path("data/_delta_log")


def commit(version, *actions):
    lines = (json.dumps({action: {"path": path}}) for action, path in actions)
    (LOG / f"{version:020}.json").write_text("\n".join(lines))


def values():
    return [sample.item() for sample in load().values()]


@pytest.fixture(autouse=True)
def table():
    LOG.mkdir(parents=True)
    for number, name in enumerate(["a", "b c", "d", "never-committed"]):
        pq.write_table(pa.table({"value": [number]}), f"data/{name}.parquet")
    commit(0, ("add", "a.parquet"), ("add", "b%20c.parquet"))
    commit(1, ("remove", "a.parquet"), ("add", "d.parquet"))


def test_removed_and_uncommitted_files_are_not_read():
    assert values() == [1, 2]
    commit(2, ("add", "a.parquet"))
    assert values() == [0, 1, 2]


def test_a_log_may_begin_with_a_checkpoint():
    actions = pa.table({"add": [{"path": "a.parquet"}, None, {"path": "b%20c.parquet"}]})
    pq.write_table(actions, LOG / f"{0:020}.checkpoint.parquet")
    (LOG / f"{0:020}.json").unlink()
    assert values() == [1, 2]


def test_a_damaged_log_is_named():
    (LOG / f"{1:020}.json").write_text('{"add": ')
    with pytest.raises(dlio.DlioError, match=r"01\.json is truncated or corrupt"):
        values()
