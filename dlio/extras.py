"""Heavy packages that are imported only when they are used."""

import importlib
from typing import Any

from dlio.errors import UsageError

_INSTALLS = {"pyarrow": "'dlio[parquet]'", "torch": "'dlio[torch]'", "tensorflow": "'dlio[tensorflow]'"}


def need(package: str, reason: str) -> Any:
    """Return a package that `reason` needs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UsageError(
            f"{reason} needs {package}, which does not load ({error}). "
            f"Run `pip install {_INSTALLS.get(package.partition('.')[0], package)}`."
        ) from error
