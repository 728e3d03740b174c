"""A box: a sweep's configuration, this very dlio, and what builds and runs an image of them. The layout is MLBox's."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from dlio.atomic import create
from dlio.documents import Model, means
from dlio.encoding import decode_text
from dlio.errors import UsageError, failed
from dlio.redaction import holds_secret
from dlio.study.box_scripts import MOUNT_POINTS, ImageOptions, box_scripts
from dlio.study.launch.package import package_files
from dlio.study.preflight import missing_extras, preflight
from dlio.study.sweep.config import Sweep, load_sweep
from dlio.study.sweep.input_files import input_files
from dlio.study.sweep.translators import SweepTranslators
from dlio.workload.files import parse_yaml


class Box(Model):
    """What `dlio box --json` prints."""

    schema: int = means("The version of this format.", default=1)
    folder: str = means("Where the box is.")
    files: list[str] = means("Their paths in it.")
    warnings: list[str] = means("What the image would lack, and the files that hold a secret.")


def _check_sweep(sweep: Sweep, translators: SweepTranslators, image: ImageOptions) -> list[str]:
    """Return warnings of what would otherwise show only once the image is built."""
    parameters = MOUNT_POINTS | sweep.parameters | translators.parameters.without_container
    runs, warnings = preflight(sweep.replaced(parameters=parameters), translators)
    if missing := missing_extras(runs, image.extras):
        flags = " ".join(f"--extra {name}" for name in missing)
        warnings.append(f"The sweep needs {' and '.join(missing.values())}. If the base image lacks that, add {flags}.")
    has_gpus = image.gpus or image.engine == "nvidia-docker"
    if not has_gpus and any(device.startswith("cuda") for run in runs for device in run.workload.model.device):
        warnings.append("The sweep uses GPUs. Add --gpus, or set GPUS=true for run.sh.")
    if engine := next((run.launch.container for run in runs if run.launch.container), None):
        warnings.append(f"launch.container would start {engine} inside the box. Remove it from the box's config/.")
    return warnings


def _holds_a_secret(name: str, data: bytes, sweep: Sweep) -> bool:
    tree = parse_yaml(data, name, "workload") if name.startswith("config/workloads/") else sweep.to_json()
    return holds_secret([tree, decode_text(data)])  # A secret may be in a comment, which only the text has.


def _write_files(folder: Path, files: Mapping[str, bytes], private: Sequence[str]) -> None:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} exists and is not an empty folder. Name a new one.")
        for empty in ("data", "logs"):
            (folder / empty).mkdir(parents=True)  # This fails if another box is being made here.
        for path, data in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            create(folder / path, data, private=path in private)
        for script in (folder / "build.sh", folder / "run.sh"):
            script.chmod(script.stat().st_mode | 0o111)
    except OSError as error:
        raise failed("write", error.filename or folder, error) from None


def write_box(config: str, folder: Path, translators: SweepTranslators, image: ImageOptions) -> Box:
    """Make a box in a new or empty folder."""
    image.check()
    sweep, warnings = load_sweep(config, translators)
    files, arguments = input_files(config, sweep, "/workspace")
    warnings += _check_sweep(sweep, translators, image)
    private = [name for name, data in files.items() if _holds_a_secret(name, data, sweep)]
    warnings += [f"{folder / name} holds a secret, so only you may read it. The image has none." for name in private]
    command = ["dlio", "sweep", *arguments, f"--output={MOUNT_POINTS['LOGS_ROOT']}"]
    # The runs are in a container already, and must not start another.
    command += [f"-P{name}={json.dumps(value)}" for name, value in translators.parameters.without_container.items()]
    files |= {path: text.encode() for path, text in box_scripts(image, command).items()}
    files |= {f"mlbox/package/{path}": data for path, data in package_files().items()}
    _write_files(folder, files, private)
    return Box(folder=str(folder), files=sorted(files), warnings=warnings)
