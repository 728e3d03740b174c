"""Sets a job's imports and its other files that are not data apart, by their paths."""

import functools
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dlio.traces.model import Role

# /dev/shm and /run/media are left out, because datasets are staged and mounted there.
_SYSTEM_FOLDER = re.compile(r"/(proc|sys|etc|dev(?!/shm/)|run(?!/media/)|var/(run|cache/fontconfig))/")
_SHARED_MEMORY = re.compile(
    r"/dev/shm/(torch_|sem\.|psm_|pym-|mpich_|nccl-|vader_|sm_segment|ucx_|__KMP_|cuda\.)|/memfd:"
)
_SCRATCH_FOLDER = re.compile(r"/(pymp-\w+|torchelastic_\w+|torchinductor_\w+|ompi\.[\w.-]+|prte\.[\w.-]+)/")
_INSTALLED_FOLDER = re.compile(r"/(usr(?!/(local/)?(data|scratch|workspace|src)\w*/)|lib(32|64)?|s?bin)/")
_PYTHON_FOLDER = re.compile(
    r"/((site|dist)-packages|__pycache__|lib(64)?/python\d[\d.]*t?|[^/]+\.(dist|egg)-info|[^/]+\.runfiles"
    r"|\.(config|nv|triton|pyenv)|\.keras(?!/datasets/)|\.cache/(matplotlib|torch_extensions))/"
)
_PYTHON_PREFIX = re.compile(r"(/.+?)/lib(64)?/python\d[\d.]*t?/")
_PREFIX_FOLDERS = ("bin", "lib", "lib64", "etc", "include", "ssl", "conda-meta")
_CODE_NAME = re.compile(r".*\.(py[ci]?|so(\.\d+)*|sh|_pth|__path_hook__)|pyvenv\.cfg|python\d+\.zip")
_FILE_NAME = re.compile(r"[^.].*\.[A-Za-z]\w{1,4}")
# A dataset may lie among what is installed, as in /usr/share/datasets.
_DATASET_NAME = re.compile(r".*\.(tfrecords?|h5|hdf5|np[yz]|parquet|arrow|tar|mds|jpe?g|wav|flac)", re.IGNORECASE)


def roles_of(paths: Sequence[str]) -> NDArray[np.uint8]:
    """Return the `Role` of each path. A Python's own folders are found by the modules that were looked for in them."""
    folders = {path[: path.rfind("/") + 1] for path in paths if "/python" in path}
    prefixes = {match[1] for match in map(_PYTHON_PREFIX.match, folders) if match}
    python_folders = tuple(f"{prefix}/{name}/" for prefix in prefixes for name in _PREFIX_FOLDERS)

    @functools.lru_cache(1 << 12)
    def role_of_folder(folder: str) -> Role:
        if _SYSTEM_FOLDER.match(folder) or _SCRATCH_FOLDER.search(folder):
            return Role.SYSTEM
        is_code = _INSTALLED_FOLDER.match(folder) or _PYTHON_FOLDER.search(folder) or folder.startswith(python_folders)
        return Role.CODE if is_code else Role.DATA

    def role_of(path: str) -> Role:
        folder, slash, name = path.rpartition("/")
        if _DATASET_NAME.fullmatch(name):
            return Role.CODE if "-packages/" in path else Role.DATA
        if _SHARED_MEMORY.match(path):
            return Role.SYSTEM
        if _CODE_NAME.fullmatch(name):
            return Role.CODE
        may_be_a_folder = not _FILE_NAME.fullmatch(name)
        return role_of_folder(f"{path}/" if may_be_a_folder else folder + slash)

    return np.fromiter(map(role_of, paths), np.uint8, len(paths))
