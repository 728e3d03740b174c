"""Sets a job's imports and its other files that are not data apart, by their paths."""

import functools
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dlio.traces.model import UNKNOWN, Files, Op, Role

# /dev/shm and most of /run are left out, because datasets are staged and mounted there.
_SYSTEM_FOLDER = re.compile(
    r"/(proc|sys|etc|dev(?!/shm/)|var/cache/fontconfig)/|/(var/)?run/($|user/(?!\d+/gvfs/)|"
    r"(systemd|udev|dbus|lock|log|mount|nscd|secrets|credentials|munge|slurm\w*|nvidia[\w-]*|\.?\w*tmp|\.\w+)/)"
)
_SHARED_MEMORY = re.compile(
    r"/dev/shm/(torch_|sem\.|psm_|pym-|mpich_|nccl-|vader_|sm_segment|ucx_|__KMP_|cuda\.)|/memfd:"
)
_SCRATCH_FOLDER = re.compile(r"/(pymp-\w+|torchelastic_\w+|torchinductor_\w+|ompi\.[\w.-]+|prte\.[\w.-]+)/")
_INSTALLED_FOLDER = re.compile(r"/(usr(?!/(local/)?(share/)?(data|scratch|workspace|src)\w*/)|lib(32|64)?|s?bin)/")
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

_PROGRAM_FOLDER = re.compile(r"/(s?bin|condabin|shims|\.?scripts)$")
_LEAST_DATASET_FILES = 64
_LEAST_DATASET_BYTES = 16 << 20
_LOOKUPS = 1 << Op.STAT | 1 << Op.LIST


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


def _folder(path: str) -> str:
    return path.rpartition("/")[0]


def find_installed_dataset(files: Files, bytes_read: NDArray[np.int64]) -> None:
    """Count files of a dataset's formats as data, wherever they lie outside a Python, if the job read much of them."""

    def are_much(found: list[int]) -> bool:
        return len(found) >= _LEAST_DATASET_FILES or bool(bytes_read[found].sum() >= _LEAST_DATASET_BYTES)

    read = np.flatnonzero((files.role != Role.DATA) & (bytes_read > 0)).tolist()
    found = [file for file in read if not _PYTHON_FOLDER.search(files.paths[file])]
    if not are_much(found):
        return
    from dlio.workload.keys.dataset import FORMAT_TRAITS

    names = re.compile("|".join(traits.names for traits in FORMAT_TRAITS.values() if traits.names), re.IGNORECASE)
    found = [file for file in found if names.search(files.paths[file])]
    if are_much(found):
        files.role[found] = Role.DATA


def set_searches_apart(files: Files, ops: NDArray[np.uint32], programs: set[int]) -> None:
    """Count the search for modules and programs as code. `ops` has a bit for each `Op` that succeeded on a file.

    That search looks at the folders above code, and asks for programs where they are not.
    """
    paths = files.paths
    is_data = files.role == Role.DATA
    above_code: set[str] = set()
    for file in np.flatnonzero(~is_data).tolist():
        folder = paths[file]
        while (folder := _folder(folder)) and folder not in above_code:
            above_code.add(folder)
    program_names = {paths[file].rpartition("/")[2] for file in programs}
    searched = {}
    for file in np.flatnonzero(is_data & (ops | _LOOKUPS == _LOOKUPS) & (files.size == UNKNOWN)).tolist():
        folder, _, name = paths[file].rpartition("/")
        if not ops[file] and (name in program_names or _PROGRAM_FOLDER.search(folder)):
            files.role[file] = Role.CODE
        elif paths[file] in above_code or not name:
            searched[paths[file]] = file
    if listed := {path for path, file in searched.items() if ops[file] & 1 << Op.LIST}:
        read = np.flatnonzero(is_data & (ops & (1 << Op.READ | 1 << Op.MMAP) != 0)).tolist()
        for path in listed.intersection(_folder(paths[file]) for file in read):  # The script lies among the samples.
            del searched[path]
    files.role[list(searched.values())] = Role.CODE
