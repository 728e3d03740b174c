from pathlib import Path

import pytest

import dlio


def test_the_samples_of_dlbs(samples_folder, cli, monkeypatch):
    monkeypatch.setenv("BENCH_ROOT", "/b")
    monkeypatch.setenv("LOGS_ROOT", "/l")
    advanced, scaling, box = (
        cli("sweep", "run", f"--config={samples_folder}/dlbs/{name}.json", "--dry-run")["experiments"]
        for name in ("advanced", "scaling", "mlbox")
    )
    enabled = [one for one in advanced if one["exp.status"] != "disabled"]
    assert (len(advanced), len(enabled)) == (540, 204)
    assert enabled[-1]["exp.log_file"] == "/b/mxnet/0.1.2.3_resnet152_256.log"
    assert {one["exp.framework"] for one in enabled} == {"nvidia_caffe", "tensorflow", "caffe2", "mxnet"}
    assert {(one["exp.status"], one["exp.status_msg"]) for one in enabled} == {("", "")}
    assert [one["exp.log_file"] for one in scaling] == [f"/b/logs/{n}_resnet50_{128 * n}.log" for n in (1, 2, 4, 8)]
    names = [f"/l/{kind}_resnet50_{batch}.log" for batch in (2, 4, 8, 16) for kind in ("float16", "float32")]
    assert [one["exp.log_file"] for one in box] == names
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("given", "derived"),
    [
        (
            {"exp.gpus": "2,3", "exp.num_nodes": 4, "nvcnn.docker_image": "box", "launch.launcher": "mpiexec"},
            {"exp.num_gpus": 8, "exp.effective_batch": 128, "exp.log_file": "2.3_vgg11_128.log", "launch.ranks": 8}
            | {"model.device": "cuda", "launch.container": "nvidia-docker", "launch.image": "box"}
            | {"runtime.EXPORT_CUDA_CACHE_PATH": "CUDA_CACHE_PATH=/workspace/cuda_cache", "framework": "tensorflow"},
        ),
        (
            {"exp.gpus": "", "exp.docker": False, "exp.dtype": "float", "runtime.launcher": "nice -n 1"},
            {"exp.device_type": "cpu", "exp.num_replicas": 1, "exp.docker_launcher": "docker", "model.device": "cpu"}
            | {"monitor.backend_pid_folder": "/dev/shm/monitor", "model.precision": "float32"}
            | {"launch.prefix": "nice -n 1", "reader.data_loader": "synthetic", "train.total_training_steps": 100},
        ),
        ({"exp.gpus": "0,1", "exp.effective_batch": 64}, {"exp.replica_batch": 32, "reader.batch_size": 32}),
        ({"reader.batch_size": 3}, {"exp.replica_batch": 3, "exp.effective_batch": 3}),
        ({"nvcnn.data_dir": "/d"}, {"exp.data": "real", "dataset.data_folder": "/d", "reader.data_loader": None}),
        ({"exp.gpus": "0:1,2:3"}, {"exp.num_gpus": 4, "exp.num_replicas": 2, "runtime.visible_gpus": "0,1,2,3"}),
        ({"exp.framework": "tensorrt"}, {"framework": "tensorrt", "model.provider": None, "train.phase": "inference"}),
        ({"exp.framework": "bvlc_caffe"}, {"exp.framework_family": "caffe", "framework": "caffe"}),
    ],
)
def test_what_follows_from_the_parameters_of_dlbs(given, derived):
    parameters = {"exp.framework": "nvcnn", "exp.model": "vgg11"} | given
    (found,) = dlio.sweep({"parameters": parameters}, dry_run=True)["experiments"]
    assert {name: found.get(name) for name in derived} == derived
