"""Turns the `launch` keys into a list of arguments. No shell ever reads it."""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence

from dlio.errors import UsageError
from dlio.study.launch.binding import launcher_variables, widening_prefix
from dlio.study.launch.keys import APPTAINERS, DOCKERS, Launch

_GPUS = {"docker": ["--gpus=all"], "podman": ["--device=nvidia.com/gpu=all"]} | {name: ["--nv"] for name in APPTAINERS}


def command_line(
    launch: Launch,
    arguments: Sequence[str],
    folders: Iterable[str | os.PathLike[str]],
    environment: Mapping[str, str],
    python_options: Sequence[str] = (),
) -> list[str]:
    """Return the command that runs `dlio ARGUMENTS` in the current folder, with `environment` added for each rank.

    A container sees the current folder and `folders`, which must exist, under their own names. Start the command in
    `launcher_environment`, with a pipe for standard input, and keep that open: Docker's and Podman's containers end
    when it closes.
    """
    python = launch.python or ("python3" if launch.container else sys.executable)
    # `env` passes variables in one way under every launcher and engine, and lets a prefix begin with NAME=VALUE.
    before = [*(f"{name}={value}" for name, value in environment.items()), *launch.prefix]
    rank = [*(["env", *before] if before else []), python, *python_options, "-m", "dlio", *arguments]
    launcher = _launcher_words(launch)
    if launch.launcher != "srun" and launch.container not in DOCKERS:
        launcher = [*widening_prefix(), *launcher]
    if not launch.container:
        return [*launcher, *rank]
    options = [*_mounts(launch, folders), *(_GPUS.get(launch.container, []) if launch.gpus else [])]
    image = [*launch.container_args, str(launch.image)]
    if launch.container in APPTAINERS:
        return [*launcher, launch.container, "exec", f"--pwd={os.getcwd()}", *options, *image, *rank]
    # Podman maps its root to the user. Docker's would leave files that the user cannot remove.
    user = [f"--user={os.getuid()}:{os.getgid()}", "--env=HOME=/tmp", "--env=USER=dlio"]
    engine = [launch.container, "run", "--rm", "--interactive", "--ipc=host", f"--workdir={os.getcwd()}"]
    # A container's random host name would keep a report from grouping repeats. Under srun the node is not known here.
    if launch.launcher != "srun" and not any(word.startswith("--uts") for word in launch.container_args):
        engine.append(f"--hostname={os.uname().nodename}")
    if launch.chosen_launcher == "mpiexec":  # mpiexec runs inside the container, and needs its variables there
        engine += [f"--env={name}" for name in launcher_variables(launch, environment)]
    engine += [*(user if launch.container != "podman" else []), *options, f"--entrypoint={python}", *image]
    engine += ["-m", "dlio.study.launch.supervisor"]
    return [*launcher, *engine, *rank] if launch.launcher == "srun" else [*engine, *launcher, *rank]


def _launcher_words(launch: Launch) -> list[str]:
    if launch.launcher == "srun":
        return ["srun", f"--ntasks={launch.ranks}", "--kill-on-bad-exit=1", *launch.launcher_args]
    if launch.chosen_launcher == "local":
        return []
    # An MPI wheel puts its mpiexec beside Python, and mpi4py then loads that wheel's library, whatever the PATH holds.
    own = not launch.container and shutil.which("mpiexec", path=os.path.dirname(launch.python or sys.executable))
    return [own or "mpiexec", "-n", str(launch.ranks), *launch.launcher_args]


def _mounts(launch: Launch, folders: Iterable[str | os.PathLike[str]]) -> list[str]:
    if launch.container in DOCKERS:
        flag = "--volume"
        marks = ":"
    else:
        flag = "--bind"
        marks = ":,"
    mounts = {}
    for folder in map(os.path.abspath, (".", *folders)):
        if any(mark in folder for mark in marks):
            raise UsageError(f"{launch.container} cannot mount {folder}. Use a folder with no {' or '.join(marks)}.")
        mounts[folder] = f"{folder}:{folder}"
    for mount in launch.mounts:
        source, _, rest = mount.partition(":")
        source = os.path.abspath(os.path.expanduser(source))  # to Docker, a relative one is the name of a volume
        mounts[(rest or source).partition(":")[0]] = f"{source}:{rest or source}"
    return [f"{flag}={mount}" for mount in mounts.values()]
