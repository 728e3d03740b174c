import json
import os
import subprocess
import sys

import pytest

import dlio
from dlio.cluster import Cluster
from dlio.compute import selection
from dlio.compute.selection import device_of
from dlio.phases.train.real_step import executor_options
from tests.support import launcher

# Like the driver's, it lists only the GPUs that the process may open. Here the letters in GPUS name those.
STAND_IN_NVML = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = strlen(getenv("GPUS")); return 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, size_t *gpu) { *gpu = getenv("GPUS")[index]; return 0; }
int nvmlDeviceGetUUID(size_t gpu, char *text) { sprintf(text, "GPU-%c0ffee", (char) gpu); return 0; }
"""
CHOOSE = """
import json, os, sys
from dlio import DlioError
from dlio.cluster import connect
from dlio.compute.selection import own_device
cluster = connect()
for device, views in json.loads(sys.argv[1]):
    os.environ["GPUS"], shown = views[cluster.rank]
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update({"CUDA_VISIBLE_DEVICES": shown} if shown else {})
    try:
        chosen = own_device((device,), cluster)
    except DlioError:
        chosen = "refused"
    everyones = cluster.gather(chosen)
    if cluster.rank == 0:
        print(*everyones)
"""


def test_ranks_tell_their_gpus_apart_by_uuid():
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libnvidia-ml.so.1"]
    subprocess.run(build, input=STAND_IN_NVML.encode(), check=True)
    cases = [
        ("cuda", [("a", "0"), ("b", "0")], "cuda:0 cuda:0"),  # --gpus-per-task=1, with device cgroups
        ("cuda:0", [("a", "0"), ("b", "0")], "cuda:0 cuda:0"),
        ("cuda", [("a", None), ("b", None)], "cuda:0 cuda:0"),  # a container for each rank
        ("cuda", [("ab", "0"), ("ab", "1")], "cuda:0 cuda:0"),
        ("cuda", [("ab", None), ("ab", None)], "cuda:0 cuda:1"),
        ("cuda", [("ab", "0,1"), ("ab", "GPU-a")], "cuda:1 cuda:0"),
        ("cuda", [("a", "MIG-1"), ("a", "MIG-2")], "cuda:0 cuda:0"),
        ("cuda", [("a", "0"), ("a", "0")], "cuda:0 cuda:1"),  # which the framework refuses
        ("cuda:0", [("ab", "1"), ("b", "0")], "refused refused"),
    ]
    line = [*launcher(2), sys.executable, "-c", CHOOSE, json.dumps([case[:2] for case in cases])]
    printed = subprocess.check_output(line, env=os.environ | {"LD_LIBRARY_PATH": os.getcwd()}, text=True, timeout=60)
    assert printed.splitlines() == [expected for *_, expected in cases]


def test_ranks_that_see_pairs_of_gpus_take_one_each():
    shown = ["a,b", "a,b", "c,d", "c,d"]
    assert [device_of(("cuda",), ("host",) * 4, shown, rank) for rank in range(4)] == ["cuda:0", "cuda:1"] * 2


class Ranks(Cluster):
    """Rank 0 of several on one host, which have the given affinity masks."""

    def __init__(self, masks):
        super().__init__()
        self.masks = masks
        self.hosts = ("host",) * len(masks)

    def gather(self, value):
        return self.masks if isinstance(value, set) else [value] * len(self.masks)


@pytest.fixture
def threads(monkeypatch):
    def on_a_host_of_64_cores(masks, quota=float("inf"), **keys):
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(masks[0]))
        monkeypatch.setattr(selection, "core_quota", lambda: quota)
        workload = dlio.load_workload(None, {"train.compute": "model", "model.name": "sensor_net"} | keys)
        return executor_options(workload, Ranks(list(map(set, masks)))).threads

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return on_a_host_of_64_cores


@pytest.mark.parametrize("framework", ["pytorch", "tensorflow", "onnxruntime", "openvino"])
def test_a_steps_threads_fit_the_mask_the_quota_and_the_other_ranks(threads, framework):
    whole = range(64)
    assert threads([whole], framework=framework) is None
    assert threads([whole], 4.5, framework=framework) == 4
    assert threads([whole], 0.5, framework=framework) == 1
    assert threads([range(8)], framework=framework) == 8
    assert threads([whole, whole], framework=framework) == 32
    assert threads([range(32), range(32, 64)], 8, framework=framework) == 4


def test_a_count_of_the_users_own_is_kept(threads, monkeypatch):
    assert threads([range(64)], 4, **{"model.threads": 16}) == 16
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert threads([range(64)], 4, framework="pytorch") == 2


def test_a_program_that_has_used_tensorflow_can_still_run_under_a_quota(monkeypatch, caplog):
    import tensorflow as tf

    tf.constant(1) + 1
    monkeypatch.setattr("dlio.phases.train.real_step.share_of_cores", lambda _: 999)
    keys = {"train.compute": "model", "model.name": "sensor_net", "framework": "tensorflow", "train.phase": "inference"}
    keys |= {"reader.data_loader": "synthetic", "train.total_training_steps": 1}
    assert dlio.run(dlio.load_workload(None, keys)).to_dict()["model"]["threads"] is None
    assert "keeps its threads" in caplog.text
