import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from dlio.errors import UsageError
from dlio.study.launch import supervisor
from dlio.study.launch.argv import command_line
from dlio.study.launch.keys import launch_from
from tests.support import BIN

NAMELESS = "run --rm --interactive --ipc=host --workdir={cwd}"
DOCKER = f"{NAMELESS} --hostname={os.uname().nodename}"
USER = "--user={uid}:{gid} --env=HOME=/tmp --env=USER=dlio"
UNBOUND = "--env=OMPI_MCA_hwloc_base_binding_policy --env=PRTE_MCA_hwloc_default_binding_policy"
VOLUMES = "--volume={cwd}:{cwd} --volume=/data:/data"
SUPERVISED = "--entrypoint=python3 box -m dlio.study.launch.supervisor"
BINDS = "exec --pwd={cwd} --bind={cwd}:{cwd} --bind=/data:/data"


def line(arguments=("run",), folders=("/data",), environment=None, **keys):
    launch = launch_from({f"launch.{name}": value for name, value in keys.items()})
    return command_line(launch, arguments, folders, environment or {})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "{python}"),
        ({"ranks": 4}, "{bin}/mpiexec -n 4 {python}"),
        ({"launcher_args": "--bind-to none", "python": "/opt/python"}, "mpiexec -n 1 --bind-to none /opt/python"),
        (
            {"launcher": "srun", "ranks": 8, "launcher_args": ["--mpi=pmix", "-N", 2], "prefix": "A=1 numactl -l"},
            "srun --ntasks=8 --kill-on-bad-exit=1 --mpi=pmix -N 2 env A=1 numactl -l {python}",
        ),
        (
            {"container": "docker", "ranks": 2, "gpus": True, "prefix": "nice"},
            f"docker {DOCKER} {UNBOUND} {USER} {VOLUMES} --gpus=all {SUPERVISED} mpiexec -n 2 env nice python3",
        ),
        ({"container": "nvidia-docker", "gpus": True}, f"nvidia-docker {DOCKER} {USER} {VOLUMES} {SUPERVISED} python3"),
        (
            {"container": "podman", "gpus": True, "launcher": "srun"},
            f"srun --ntasks=1 --kill-on-bad-exit=1 podman {NAMELESS} {VOLUMES} --device=nvidia.com/gpu=all "
            f"{SUPERVISED} python3",
        ),
        (
            {"container": "podman", "mounts": ["models:/m:ro", "/fast:/data"], "container_args": "--cpus 2"},
            f"podman {DOCKER} --volume={{cwd}}:{{cwd}} --volume=/fast:/data --volume={{cwd}}/models:/m:ro "
            "--entrypoint=python3 --cpus 2 box -m dlio.study.launch.supervisor python3",
        ),
        (
            {"container": "apptainer", "launcher": "srun", "ranks": 2, "gpus": True},
            f"srun --ntasks=2 --kill-on-bad-exit=1 apptainer {BINDS} --nv box python3",
        ),
        ({"container": "singularity", "ranks": 2}, f"mpiexec -n 2 singularity {BINDS} box python3"),
    ],
)
def test_command_lines(keys, expected):
    names = {"cwd": os.getcwd(), "python": sys.executable, "bin": BIN, "uid": os.getuid(), "gid": os.getgid()}
    image = {"image": "box"} if "container" in keys else {}
    assert line(**keys, **image) == [*(word.format(**names) for word in expected.split()), "-m", "dlio", "run"]


def test_words_reach_every_rank_as_they_are():
    text = "a 'b' $(touch made); `touch made` *"
    show = [sys.executable, "-c", "import os, sys; os.write(1, f\"{os.environ['A']}|{sys.argv[-1]}\\n\".encode())"]
    printed = subprocess.check_output(line([text], environment={"A": text}, ranks=2, prefix=show), text=True)
    assert printed.splitlines() == [f"{text}|{text}"] * 2
    assert not os.listdir()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rank": 2}, "The nearest is launch.ranks"),
        ({"ranks": 0}, "bad value 0 for launch.ranks"),
        ({"prefix": "taskset '"}, "should close its quotes"),
        ({"prefix": ["a\0"]}, "should be text, or a list of words"),
        ({"launcher": "local", "ranks": 2}, "starts one rank"),
        ({"container": "docker"}, "needs the name of an image"),
        ({"container": "docker", "image": "--privileged"}, "needs the name of an image"),
        ({"image": "box"}, "launch.image needs launch.container"),
        ({"container": "docker", "image": "box", "launcher": "srun", "ranks": 2}, "Use apptainer"),
        ({"container": "apptainer", "image": "box", "folders": ["/a,b"]}, "cannot mount /a,b"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(UsageError, match=message):
        line(**keys)


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("sleep 100 & echo $!; wait", 128 + signal.SIGTERM),
        ("trap '' TERM; sleep 100 & echo $!; wait", 128 + signal.SIGKILL),
        ("trap '' TERM; sleep 100 & trap - TERM; echo $!; wait", 128 + signal.SIGTERM),  # as under `time`
    ],
)
def test_a_supervised_command_and_its_children_end_with_its_input(script, status):
    hurried = Path(supervisor.__file__).read_text().replace("GRACE_SECONDS = 20", "GRACE_SECONDS = 1")
    words = [sys.executable, "-c", hurried, "sh", "-c", script]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        time.sleep(0.1)
        assert child.status() != psutil.STATUS_ZOMBIE
        process.stdin.close()
        assert process.wait(30) == status
        assert not child.is_running()
