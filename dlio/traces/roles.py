"""Sets a job's imports and its other files that are not data apart, by their paths."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dlio.traces.model import Role

# /dev/shm and /run/media are left out, because datasets are staged and mounted there.
_SYSTEM = re.compile(
    r"/(proc|sys|etc|dev(?!/shm/)|run(?!/media/)|var/(run|cache/fontconfig))(/|$)"
    r"|/dev/shm/(torch_|sem\.|psm_|pym-|mpich_|nccl-|vader_|sm_segment|ucx_|__KMP_|cuda\.)"
    r"|/memfd:"
)
_INSTALLED = re.compile(r"/(usr(?!/(local/)?(data|scratch|workspace|src)\w*/)|lib(32|64)?|s?bin)(/|$)")
_PYTHON_FOLDER = re.compile(
    r"/((site|dist)-packages|__pycache__|lib(64)?/python\d[\d.]*t?|[^/]+\.(dist|egg)-info)(/|$)"
)
_CODE_NAME = re.compile(r"(\.(py[ci]?|so(\.\d+)*|sh)|/pyvenv\.cfg|/python\d+\.zip)$")


def _role_of_folder(folder: str) -> Role:
    if _SYSTEM.match(folder):
        return Role.SYSTEM
    return Role.CODE if _INSTALLED.match(folder) or _PYTHON_FOLDER.search(folder) else Role.DATA


def roles_of(paths: Iterable[str]) -> NDArray[np.uint8]:
    """Return the `Role` of each path."""
    return np.fromiter((Role.CODE if _CODE_NAME.search(path) else _role_of_folder(path) for path in paths), np.uint8)
