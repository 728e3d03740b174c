import os
import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest

import dlio
from dlio.cluster import Cluster
from dlio.phases.discovery import discover
from dlio.pipeline.frameworks.pipeline import FrameworkPipeline
from tests.support import generate, workload


def replace(path):
    """With a file of the same bytes, size and modification time."""
    shutil.copy2(path, "other")
    os.replace("other", path)


def rewrite(path):
    path.write_bytes(path.read_bytes())


def append(path):
    with path.open("ab") as file:
        file.write(b"more")


def dataset(name, generated, **reader):
    files = generate(name, 3)
    if not generated:
        Path("data/dlio-manifest.json").unlink()
    found = discover(workload(reader=reader), Cluster())
    time.sleep(0.02)  # the times of files move in ticks
    return files, found


@pytest.mark.parametrize("generated", [True, False])
@pytest.mark.parametrize("change", [replace, rewrite, append])
def test_a_change_is_noticed_by_path_and_by_descriptor_in_that_file_alone(change, generated):
    files, found = dataset("npy", generated)
    change(files[1])
    paths = found.index.paths
    paths.check(0)
    paths.check(2)
    with pytest.raises(dlio.DlioError, match=f"{files[1].name} was replaced or changed"):
        paths.check(1)
    with files[1].open("rb") as file, pytest.raises(dlio.DlioError, match="replaced or changed"):
        paths.check(1, file.fileno())


def test_a_copy_of_a_generated_dataset_with_times_in_the_future_is_not_taken_for_changed():
    for path in generate("npy", 3):
        os.utime(path, (time.time() + 3600,) * 2)
    shutil.copytree("data", "copy")
    paths = discover(workload("copy"), Cluster()).index.paths
    assert paths.checked
    for file in range(3):
        paths.check(file)


@pytest.mark.parametrize(("name", "access"), [("tfrecord", "stream"), ("npy", "stream"), ("hdf5", "indexed")])
def test_a_frameworks_loader_refuses_a_replaced_file(name, access):
    files, found = dataset(name, False, use_framework_loader=True, access=access)
    pipeline = FrameworkPipeline(found.dataset, Cluster())
    replace(files[2])
    with closing(pipeline.epoch(0)) as epoch, pytest.raises(dlio.DlioError, match=f"{files[2].name} was replaced"):
        list(iter(epoch.take, None))
