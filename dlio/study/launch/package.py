"""Packs the running dlio for a box or another host. It may be a clone or have been edited, so no index has it.

The wheel takes the kernels as they are compiled here, and packing takes 0.3 s. `python -m build` would compile them
again, which takes 3 minutes and needs a compiler. Even on a copy of the tree with compiled kernels it took 2.0 s.
"""

import configparser
import io
import sys
import sysconfig
import tempfile
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dlio
from dlio.workload.lookup import find, preset_names

EXTRAS = ("mpich", "openmpi", "parquet", "zarr", "torch", "tensorflow", "onnx", "openvino")

_PACKAGE = Path(dlio.__file__).parent
_PROJECT_FILES = ("pyproject.toml", "setup.py", "README.md", "LICENSE")


def package_files() -> dict[str, bytes]:
    """Return a wheel, an archive of the sources, and the script that installs one of the two, by file name.

    The same dlio always gives the same bytes, which is how a host that has it already is recognised.
    """
    root = _PACKAGE / "_project" if (_PACKAGE / "_project").is_dir() else _PACKAGE.parent  # the latter in a checkout
    project = {name: (root / name).read_bytes() for name in _PROJECT_FILES}
    presets = {f"{name}.yaml": find(name).read_bytes() for name in preset_names()}
    code = {}
    kernels = {}
    for path in _PACKAGE.rglob("*"):
        parts = path.relative_to(_PACKAGE).parts
        if not path.is_file() or parts[0] in ("presets", "_project") or "__pycache__" in parts or path.name[0] == ".":
            continue
        if path.name.endswith(sysconfig.get_config_var("EXT_SUFFIX")):
            kernels["/".join(parts)] = path.read_bytes()
        elif path.suffix != ".so":
            code["/".join(parts)] = path.read_bytes()

    release = f"dlio-{dlio.__version__}"
    python = f"cp{sysconfig.get_config_var('py_version_nodot')}"
    tag = f"{python}-{python}{sys.abiflags}-{sysconfig.get_platform().replace('-', '_')}"
    installed = _below("dlio", code | kernels | _below("presets", presets) | _below("_project", project))
    installed |= _below(f"{release}.dist-info", _metadata(root, tag))
    wheel_name = f"{release}-{tag}.whl"
    return {
        wheel_name: _wheel(wheel_name, installed),
        f"{release}.zip": _zipped(_below(release, project | _below("dlio", code) | _below("workloads", presets))),
        "install.py": code["study/launch/install.py"],
    }


def _below(folder: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {f"{folder}/{name}": data for name, data in files.items()}


def _zipped(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()


def _wheel(file_name: str, files: Mapping[str, bytes]) -> bytes:
    from wheel.wheelfile import WheelFile

    class UndatedWheel(WheelFile):  # type: ignore[misc]
        """A wheel whose entries, its RECORD included, do not carry the time of writing."""

        def writestr(self, name: str, data: Any) -> None:
            super().writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, file_name)
        with UndatedWheel(path, "w") as wheel:
            for name, data in sorted(files.items()):
                wheel.writestr(name, data)
        return path.read_bytes()


def _metadata(root: Path, tag: str) -> dict[str, bytes]:
    """Return the files of `.dist-info`. They come from pyproject.toml, since an editable install's may be stale."""
    from pyproject_metadata import StandardMetadata

    settings = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))
    settings["project"] |= {"version": dlio.__version__, "dynamic": []}
    project = StandardMetadata.from_pyproject(settings, root)
    entry_points = configparser.ConfigParser()
    entry_points.read_dict({"console_scripts": project.scripts, **project.entrypoints})
    entry_points.write(text := io.StringIO())
    return {
        "METADATA": bytes(project.as_rfc822()),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: dlio\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        "entry_points.txt": text.getvalue().encode(),
        "licenses/LICENSE": (root / "LICENSE").read_bytes(),
    }
