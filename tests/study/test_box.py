import functools
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

import dlio
from dlio.study.launch.package import package_files
from tests.support import tree

SWEEP = {
    "parameters": {
        "workflow.generate_data": True,
        "dataset.data_folder": "${DATA_ROOT}/${dataset.format}",
        "dataset.num_files_train": 3,
        "exp.log_file": "${LOGS_ROOT}/${dataset.format}.log",
    },
    "variables": {"dataset.format": ["npz", "tfrecord"]},
}
RUN = f"run --rm --ipc=host --hostname={os.uname().nodename}"
PROXIES = "--build-arg=http_proxy --build-arg=https_proxy --build-arg=no_proxy"
MOUNTS = "{0}={{box}}/config:/workspace/config:ro {0}={{box}}/data:/workspace/data {0}={{box}}/logs:/workspace/logs"
VOLUMES = MOUNTS.format("--volume")
USER = f"--user={os.getuid()}:{os.getgid()} --env=HOME=/tmp --env=USER=dlio"


packed_once = functools.cache(package_files)


@pytest.fixture(autouse=True)
def _config_and_package(monkeypatch):
    monkeypatch.setattr("dlio.study.box.package_files", packed_once)
    Path("sweep.json").write_text(json.dumps(SWEEP))


def test_the_scripts_command_lines(cli, tmp_path):
    """With engines that only print their arguments."""
    box = tmp_path / "a $(box)"
    mlbox = ["--work_dir", box, "--base_image", "nvcr.io/nvidia/pytorch:25.01-py3", "--docker_image", "lab/io:1"]
    cli("box", "--config", "sweep.json", *mlbox, "--hashtag", "7c5ca5a", "--gpus", "--extra", "mpich")
    assert (box / "config/config.json").read_text() == json.dumps(SWEEP)
    for name, start in {"Dockerfile": "FROM", "Apptainer.def": "From:"}.items():
        text = (box / "mlbox" / name).read_text()
        assert f"\n{start} nvcr.io/nvidia/pytorch:25.01-py3\n" in text
        assert " python3 /opt/dlio/package/install.py /opt/dlio/env mpich\n" in text

    docker = f"build {PROXIES} --tag=lab/io:1 {{word}} ."
    apptainer = ("build {word} {box}/box.sif Apptainer.def", f"run {MOUNTS.format('--bind')} -x --nv {{box}}/box.sif")
    for engine, (build, run) in {
        "docker": (docker, f"{RUN} {VOLUMES} {USER} -x --gpus=all lab/io:1"),
        "nvidia-docker": (docker, f"{RUN} {VOLUMES} {USER} -x lab/io:1"),
        "podman": (docker, f"{RUN} {VOLUMES} -x --device=nvidia.com/gpu=all lab/io:1"),
        "apptainer": apptainer,
        "singularity": apptainer,
    }.items():
        (tmp_path / engine).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / engine).chmod(0o755)
        environment = {"PATH": f"{tmp_path}:{os.defpath}", "ENGINE": engine, "ENGINE_ARGS": "-x"}
        for script, expected in {"build.sh": build, "run.sh": f"{run} {{word}}"}.items():
            printed = subprocess.check_output([box / script, "a *"], env=environment, text=True)
            assert printed.splitlines() == [word.format(box=box, word="a *") for word in expected.split()]
    refused = subprocess.run([box / "run.sh"], env=environment | {"GPUS": "1"}, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout, refused.stderr) == (2, "", "GPUS should be true or false.\n")


def test_the_wheel_and_the_sources_are_this_dlio(cli):
    cli("box", "--config", "sweep.json")
    (wheel,), (sources,) = (Path("box/mlbox/package").glob(pattern) for pattern in ("*.whl", "*.zip"))
    shutil.unpack_archive(sources)
    checkout = Path(__file__).parents[2]
    unpacked = tree(f"dlio-{dlio.__version__}")
    assert unpacked == {name: (checkout / name).read_bytes() for name in unpacked}
    kernels = {str(path.relative_to(checkout)) for path in checkout.glob("dlio/_native/*.p[xy][dx]")}
    assert {"setup.py", "pyproject.toml", "workloads/demo.yaml", "dlio/_native/crc.h", *kernels} <= unpacked.keys()

    # What is installed from the wheel, far from any checkout, packs the same again.
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("installed")
    subprocess.run([sys.executable, "-m", "dlio", "box", "--config=../sweep.json"], cwd="installed", check=True)
    assert tree("installed/box") == tree("box")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--output", "."], "is not an empty folder"),
        (["--output", "sweep.json"], "is not an empty folder"),
        (["--base-image", "a\nRUN b"], "should be the name of an image"),
        (["--image", "$(a)"], "should be the name of an image"),
        (["--image", "lab/IO:1"], "lower case"),
        (["--config", __file__], "is not"),
    ],
)
def test_refusals_change_nothing(cli, words, message):
    assert message in cli("box", "--config", "sweep.json", *words, status=2)["error"]
    assert os.listdir() == ["sweep.json"]
    assert json.loads(Path("sweep.json").read_text()) == SWEEP


def test_a_mistyped_key_is_refused(cli):
    Path("typo.yaml").write_text("variables: {reader.read_thread: [1, 2]}")
    assert "The nearest is reader.read_threads" in cli("box", "--config=typo.yaml", status=2)["error"]
    assert not Path("box").exists()


@pytest.mark.parametrize(
    ("keys", "words", "expected"),
    [
        ({"launch.ranks": 2}, [], ["add --extra mpich"]),
        ({"launch.ranks": 2}, ["--extra=openmpi"], []),
        ({"exp.framework": "nvtfcnn", "exp.model": "resnet50"}, [], ["add --extra tensorflow", "Add --gpus"]),
        ({"exp.framework": "nvtfcnn", "exp.model": "resnet50"}, ["--gpus", "--extra=tensorflow"], []),
        ({"launch.container": "podman", "launch.image": "box"}, [], ["start podman inside the box"]),
        ({"dataset.data_folder": "${ONLY_THERE}"}, [], ["${ONLY_THERE}, which is undefined"]),
    ],
)
def test_warnings_of_what_the_box_will_lack(cli, keys, words, expected):
    Path("sweep.json").write_text(json.dumps({"parameters": {"exp.log_file": "${LOGS_ROOT}/a.log"} | keys}))
    for warning, text in zip(cli("box", "--config=sweep.json", *words)["warnings"], expected, strict=True):
        assert text in warning


def _make_base_image(root):
    """A shell, this Python, pip and what dlio depends on. No dlio, and no compiler."""
    from packaging.requirements import Requirement

    def copy(path, to=None):
        (target := root / str(to or path).lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)

    python = Path(sys.executable).resolve()
    library = sysconfig.get_path("stdlib")
    shutil.copytree(library, root / library[1:], ignore=shutil.ignore_patterns("site-packages", "test", "*.pyc", "*.a"))
    packages = Path(sysconfig.get_path("purelib", vars={"base": sys.base_prefix}))
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], "pip"]
    for need in map(Requirement, wanted):
        if not need.marker or need.marker.evaluate({"extra": ""}):
            wanted += importlib.metadata.requires(need.name) or []
            for file in importlib.metadata.files(need.name):
                if file.parts[0] != ".." and file.locate().exists():
                    copy(file.locate(), packages / file)
    programs = [python, "/bin/sh", "/usr/bin/env"]
    linked = subprocess.run(["ldd", *programs, *root.rglob("*.so")], capture_output=True, text=True).stdout
    for path in {*programs, *re.findall(r"(/\S+) \(0x", linked)}:
        if not Path(path).is_relative_to(root):
            copy(path)
    (root / "tmp").mkdir(exist_ok=True)
    if not (root / "usr/bin/python3").exists():
        (root / "usr/bin/python3").symlink_to(python)


@pytest.mark.slow
def test_a_box_is_built_and_run(cli, tmp_path, monkeypatch):
    if not shutil.which("buildah") or os.getuid():
        pytest.skip("this needs buildah, and root")
    storage = f'[storage]\ndriver = "vfs"\ngraphroot = "{tmp_path}/images"\nrunroot = "{tmp_path}/run"\n'
    (tmp_path / "storage.conf").write_text(storage)
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(tmp_path / "storage.conf"))
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    _make_base_image(tmp_path / "base/root")
    Path("base/Dockerfile").write_text("FROM scratch\nCOPY root /\nENV PIP_NO_INDEX=1 PATH=/usr/bin:/bin\n")
    subprocess.run(["buildah", "build", "--pull=never", "--tag=localhost/base", "base"], check=True)

    cli("box", "--config", "sweep.json", "--base-image", "localhost/base", "--engine", "buildah")
    subprocess.run(["box/build.sh", "--pull=never"], check=True)
    subprocess.run(["box/run.sh"], check=True)
    results = [json.loads(path.read_text()) for path in Path("box/logs").glob("runs/*/result.json")]
    assert [(result["status"], result["train"]["samples"]) for result in results] == [("ok", 3)] * 2
    for name in SWEEP["variables"]["dataset.format"]:
        assert '__exp.status__="ok"' in Path(f"box/logs/{name}.log").read_text()
        assert len(list(Path(f"box/data/{name}/train").iterdir())) == 3
    for folder in ("base", "images"):
        shutil.rmtree(folder)
