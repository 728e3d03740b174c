"""Heavy packages that are imported only when they are used."""

import importlib
import os
from typing import Any

from dlio.errors import UsageError

_INSTALLS = {
    "pyarrow": "'dlio[parquet]'",
    "numcodecs": "'dlio[zarr]'",
    "darshan": "'dlio[darshan]'",
    "flask": "'dlio[web]'",
    "waitress": "'dlio[web]'",
    "torch": "'dlio[torch]'",
    "tensorflow": "'dlio[tensorflow]'",
    "onnx": "'dlio[onnx]'",
    "onnxruntime": "'dlio[onnx]'",
    "onnxscript": "'dlio[onnx]'",
    "openvino": "'dlio[openvino]'",
    "tensorrt": "'dlio[tensorrt]'",
    "cuda": "'dlio[tensorrt]'",
}
# These runtimes send telemetry as they are imported, unless this is set. Any package here may import one of them.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}


def need(package: str, reason: str) -> Any:
    """Import a package, or raise an error that says that `reason` needs it and how to install it."""
    os.environ.update(_NO_TELEMETRY)
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UsageError(
            f"{reason} needs {package}, which does not load ({error}). "
            f"Run `pip install {_INSTALLS.get(package.partition('.')[0], package)}`."
        ) from error
