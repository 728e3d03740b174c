"""The files of a box that build its image and run it."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import dlio
from dlio.errors import UsageError

ENGINES = ("docker", "nvidia-docker", "podman", "buildah", "apptainer", "singularity")
MOUNT_POINTS = {"CONFIG_ROOT": "/workspace/config", "LOGS_ROOT": "/workspace/logs", "DATA_ROOT": "/workspace/data"}

_IMAGE_NAME = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)

_DOCKERFILE = """\
# dlio {version}. The base image needs Python 3.11 or later, as python3.
FROM {base}
COPY package /opt/dlio/package
RUN {install}
ENV PATH=/opt/dlio/env/bin:$PATH {roots}
WORKDIR /workspace/data
ENTRYPOINT {entrypoint}
"""

_DEFINITION = """\
Bootstrap: docker
From: {base}

%files
    package /opt/dlio/package

%post
    {install}
    mkdir -p {mount_points}

%environment
    export PATH=/opt/dlio/env/bin:$PATH {roots}

%runscript
    cd /workspace/data && exec {sweep} "$@"
"""

_SCRIPT = """\
#!/usr/bin/env bash
# {usage}
set -euo pipefail
box=$(cd -- "$(dirname -- "$0")" && pwd)
engine=${{ENGINE:-{engine}}}
image={image}

{body}
*) echo "ENGINE should be one of: {engines}" >&2; exit 2 ;;
esac
"""

_BUILD = """\
cd "$box/mlbox"
case $engine in
docker | nvidia-docker | podman | buildah)
    # Named with no value, a proxy is taken from the environment, and its password stays off the command line.
    exec "$engine" build --build-arg=http_proxy --build-arg=https_proxy --build-arg=no_proxy --tag="$image" "$@" . ;;
apptainer | singularity)
    exec "$engine" build "$@" "$box/box.sif" Apptainer.def ;;"""

_RUN = """\
gpus=${{GPUS:-{gpus}}}
[ "$gpus" = true ] || [ "$gpus" = false ] || {{ echo "GPUS should be true or false." >&2; exit 2; }}
data=${{DATA_ROOT:-$box/data}} logs=${{LOGS_ROOT:-$box/logs}}
mkdir -p -- "$data" "$logs"
data=$(realpath -- "$data") logs=$(realpath -- "$logs")
mounts=("$box/config:/workspace/config:ro" "$data:/workspace/data" "$logs:/workspace/logs")
read -ra options <<<"${{ENGINE_ARGS:-}}"
case $engine:$gpus in
docker:true) options+=(--gpus=all) ;;
podman:true) options+=(--device=nvidia.com/gpu=all) ;;
apptainer:true | singularity:true) options+=(--nv) ;;
buildah:true) echo "buildah gives a container no GPU. Set another ENGINE, or GPUS=false." >&2; exit 2 ;;
esac

case $engine in
docker | nvidia-docker | podman)
    # Podman maps its root to the user. Docker's would leave files that the user cannot remove.
    [ "$engine" = podman ] || options=(--user="$(id -u):$(id -g)" --env=HOME=/tmp --env=USER=dlio "${{options[@]}}")
    exec "$engine" run --rm --ipc=host --hostname="$HOSTNAME" "${{mounts[@]/#/--volume=}}" \\
        "${{options[@]}}" "$image" "$@" ;;
buildah)
    container=$(buildah from --pull=never "$image")
    trap 'buildah rm "$container" >/dev/null' EXIT
    buildah run "${{mounts[@]/#/--volume=}}" "${{options[@]}}" "$container" -- {sweep} "$@" ;;
apptainer | singularity)
    exec "$engine" run "${{mounts[@]/#/--bind=}}" "${{options[@]}}" "$box/box.sif" "$@" ;;"""


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """How a box's image is built and run."""

    base_image: str
    name: str
    engine: str
    extras: Sequence[str]  # of dlio, to install
    gpus: bool

    def check(self) -> None:
        """Refuse names that an engine would, or that a script could take for code."""
        for reference in (self.base_image, self.name):
            if not _IMAGE_NAME.fullmatch(reference):
                raise UsageError(f"{reference!r} should be the name of an image, such as python:3.12.")
        without_tag = re.sub(r":[^/]*$", "", self.name)
        repository = without_tag.rpartition("/")[2]
        if repository != repository.lower():
            raise UsageError(f"the engines want an image's name in lower case, and {self.name!r} is not.")


def box_scripts(image: ImageOptions, command: Sequence[str]) -> dict[str, str]:
    """Return the texts of the files, by their paths in the box. The container runs `command`."""
    fields = {
        "version": dlio.__version__,
        "base": image.base_image,
        "image": image.name,
        "engine": image.engine,
        "engines": " ".join(ENGINES),
        "gpus": str(image.gpus).lower(),
        "roots": " ".join(f"{name}={path}" for name, path in MOUNT_POINTS.items()),
        "mount_points": " ".join(MOUNT_POINTS.values()),
        "install": " ".join(["python3", "/opt/dlio/package/install.py", "/opt/dlio/env", *image.extras]),
        "entrypoint": json.dumps(command),
        "sweep": shlex.join(command),
    }
    build = "Builds the image. Arguments go to the engine, which ENGINE may name."
    run = "Runs the sweep. Arguments go to `dlio sweep`. ENGINE, ENGINE_ARGS, GPUS, DATA_ROOT and LOGS_ROOT may be set."
    return {
        "mlbox/Dockerfile": _DOCKERFILE.format(**fields),
        "mlbox/Apptainer.def": _DEFINITION.format(**fields),
        "build.sh": _SCRIPT.format(usage=build, body=_BUILD, **fields),
        "run.sh": _SCRIPT.format(usage=run, body=_RUN.format(**fields), **fields),
    }
