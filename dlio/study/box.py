"""A box: a sweep's configuration, this very dlio, and what builds and runs an image of them. The layout is MLBox's."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import dlio
from dlio.atomic import create
from dlio.encoding import decode_text
from dlio.errors import UsageError, failed
from dlio.redaction import holds_secret
from dlio.study.launch.package import package_files
from dlio.study.preflight import missing_extras, preflight
from dlio.study.sweep.config import Sweep, load_sweep
from dlio.study.sweep.input_files import input_files
from dlio.study.sweep.translators import SweepTranslators
from dlio.workload.files import parse_yaml

ENGINES = ("docker", "nvidia-docker", "podman", "buildah", "apptainer", "singularity")

_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)
_ROOTS = {"CONFIG_ROOT": "/workspace/config", "LOGS_ROOT": "/workspace/logs", "DATA_ROOT": "/workspace/data"}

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
class Box:
    """What `dlio box --json` prints."""

    schema: int = 1
    folder: str
    files: list[str]
    warnings: list[str]


def _check_sweep(sweep: Sweep, translators: SweepTranslators, extra: Sequence[str], *, gpus: bool) -> list[str]:
    """Return warnings of what would otherwise show only once the image is built."""
    parameters = _ROOTS | sweep.parameters | translators.parameters.without_container
    runs, warnings = preflight(sweep.model_copy(update={"parameters": parameters}), translators)
    if missing := missing_extras(runs, extra):
        flags = " ".join(f"--extra {name}" for name in missing)
        warnings.append(f"The sweep needs {' and '.join(missing.values())}. If the base image lacks that, add {flags}.")
    if not gpus and any(device.startswith("cuda") for run in runs for device in run.workload.model.device):
        warnings.append("The sweep uses GPUs. Add --gpus, or set GPUS=true for run.sh.")
    if engine := next((run.launch.container for run in runs if run.launch.container), None):
        warnings.append(f"launch.container would start {engine} inside the box. Remove it from the box's config/.")
    return warnings


def _holds_a_secret(name: str, data: bytes, sweep: Sweep) -> bool:
    tree = parse_yaml(data, name, "workload") if name.startswith("config/workloads/") else sweep.model_dump()
    return holds_secret([tree, decode_text(data)])  # the text, for its comments


def write_box(
    config: str,
    folder: Path,
    translators: SweepTranslators,
    *,
    base_image: str,
    image: str,
    engine: str,
    extra: Sequence[str],
    gpus: bool,
) -> Box:
    """Make a box in a new or empty folder."""
    for reference in (base_image, image):
        if not _IMAGE.fullmatch(reference):
            raise UsageError(f"{reference!r} should be the name of an image, such as python:3.12.")
    if (name := re.sub(r":[^/]*$", "", image).rpartition("/")[2]) != name.lower():
        raise UsageError(f"the engines want an image's name in lower case, and {image!r} is not.")
    loaded, warnings = load_sweep(config, translators)
    files, arguments = input_files(config, loaded, "/workspace")
    warnings += _check_sweep(loaded, translators, extra, gpus=gpus or engine == "nvidia-docker")
    private = [name for name, data in files.items() if _holds_a_secret(name, data, loaded)]
    warnings += [f"{folder / name} holds a secret, so only you may read it. The image has none." for name in private]
    sweep = ["dlio", "sweep", *arguments, f"--output={_ROOTS['LOGS_ROOT']}"]
    # The runs are in a container already, and must not start another.
    sweep += [f"-P{name}={json.dumps(value)}" for name, value in translators.parameters.without_container.items()]
    fields = {
        "version": dlio.__version__,
        "base": base_image,
        "image": image,
        "engine": engine,
        "engines": " ".join(ENGINES),
        "gpus": str(gpus).lower(),
        "roots": " ".join(f"{name}={path}" for name, path in _ROOTS.items()),
        "mount_points": " ".join(_ROOTS.values()),
        "install": " ".join(["python3", "/opt/dlio/package/install.py", "/opt/dlio/env", *extra]),
        "entrypoint": json.dumps(sweep),
        "sweep": shlex.join(sweep),
    }
    build = "Builds the image. Arguments go to the engine, which ENGINE may name."
    run = "Runs the sweep. Arguments go to `dlio sweep`. ENGINE, ENGINE_ARGS, GPUS, DATA_ROOT and LOGS_ROOT may be set."
    texts = {
        "mlbox/Dockerfile": _DOCKERFILE.format(**fields),
        "mlbox/Apptainer.def": _DEFINITION.format(**fields),
        "build.sh": _SCRIPT.format(usage=build, body=_BUILD, **fields),
        "run.sh": _SCRIPT.format(usage=run, body=_RUN.format(**fields), **fields),
    }
    files |= {path: text.encode() for path, text in texts.items()}
    files |= {f"mlbox/package/{path}": data for path, data in package_files().items()}

    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} exists and is not an empty folder. Name a new one.")
        for empty in ("data", "logs"):
            (folder / empty).mkdir(parents=True)  # fails if another box is being made here
        for path, data in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            create(folder / path, data, private=path in private)
        for script in (folder / "build.sh", folder / "run.sh"):
            script.chmod(script.stat().st_mode | 0o111)
    except OSError as error:
        raise failed("write", error.filename or folder, error) from None
    return Box(folder=str(folder), files=sorted(files), warnings=warnings)
