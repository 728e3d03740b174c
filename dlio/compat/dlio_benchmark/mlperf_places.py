"""How MLCommons' fork of DLIO says where files are: its types of storage, its URI schemes and its variables."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from dlio.compat.dlio_benchmark.mlperf_keys import OPTIONS, checked, ours
from dlio.encoding import decode_text
from dlio.errors import UsageError, failed
from dlio.workload import Parameters
from dlio.workload.values import Word

STORAGE_TYPES = ("direct_fs", "s3dlio", "s3_torch")

_TYPE = "storage.storage_type"
_ROOT = "storage.storage_root"
_DATA = "dataset.data_folder"
_CHECKPOINTS = "checkpoint.checkpoint_folder"
_ENDPOINT = f"{OPTIONS}.endpoint_url"
_DIRECT = "direct://"
_LOCAL_SCHEMES = ("file", "direct")
_Scheme = Annotated[Literal["s3", "az", "gs", "file", "direct"], Word]
_RANGE = re.compile(r"\{(\d{1,5})\.\.\.(\d{1,5})\}")


def _endpoints_in_file(path: str) -> list[str]:
    try:
        lines = [line.strip() for line in decode_text(Path(path).read_bytes()).splitlines()]
    except OSError as error:
        raise UsageError(f"S3_ENDPOINT_FILE is set, but dlio {failed('read', path, error)}") from None
    except ValueError:
        raise UsageError(f"S3_ENDPOINT_FILE is {path}, which is not text. It should have a URL a line.") from None
    if not (endpoints := [line for line in lines if line and not line.startswith("#")]):
        raise UsageError(f"S3_ENDPOINT_FILE is {path}, which names no server. It should have a URL a line.")
    return endpoints


def _endpoints_of_environment() -> str | list[str] | None:
    """Return the servers that the fork's own variables name, in mlpstorage's order. Our client reads AWS's itself."""

    def variable(name: str) -> str:
        return os.environ.get(name, "").strip()

    if listed := variable("S3_ENDPOINT_URIS"):
        return listed
    if template := variable("S3_ENDPOINT_TEMPLATE"):
        if not (span := _RANGE.search(template)):
            return template
        if not (numbers := range(int(span[1]), int(span[2]) + 1)):
            raise UsageError(f"S3_ENDPOINT_TEMPLATE has the range {span[0]}, which is empty. Put its lower end first.")
        return [template.replace(span[0], str(number)) for number in numbers]  # unpadded, as in mlpstorage
    if path := variable("S3_ENDPOINT_FILE"):
        return _endpoints_in_file(path)
    return None if variable("AWS_ENDPOINT_URL") else variable("S3_ENDPOINT") or None


def _set_direct(values: Parameters, *, data: bool, checkpoints: bool) -> list[str]:
    warnings = []
    is_direct = {
        "checkpoint.odirect": checkpoints and ours(values, "workflow.checkpoint", bool),
        "reader.odirect": data and ours(values, "workflow.train", bool),
    }
    for key in filter(is_direct.get, is_direct):
        if not checked(values, key, bool, default=True):
            warnings.append(f"{key} has no effect: the storage is named as direct.")
        values[key] = True
    if data and ours(values, "workflow.generate_data", bool):
        warnings.append("The dataset is generated through the page cache and then flushed. O_DIRECT is for reading it.")
    return warnings


def _in_object_store(values: Parameters, scheme: str) -> None:
    root = str(values.get(_ROOT) or "")
    values[_TYPE] = "s3" if scheme == "s3" else None
    if root and "://" not in root:
        root = values[_ROOT] = f"{scheme}://{root.lstrip('/')}"
    if scheme == "s3" and values.get(_ENDPOINT) is None:
        values[_ENDPOINT] = _endpoints_of_environment()
    # mlpstorage takes the scheme off a checkpoint folder's URL, which then begins with its bucket.
    folder = str(values.get(_CHECKPOINTS) or "")
    removed = os.environ.get("MLPSTORAGE_CHECKPOINT_URI_SCHEME")
    bucket = root.partition("://")[2].partition("/")[0]
    if folder and "://" not in folder and folder[0] != "/" and (removed or folder.partition("/")[0] == bucket):
        values[_CHECKPOINTS] = f"{removed or scheme}://{folder}"


def _needs_no_root(values: Parameters) -> bool:
    """mlpstorage also gives a root where the one folder that is used has it in its own path already."""
    root = values.get(_ROOT)
    if ours(values, "workflow.train", bool) or ours(values, "workflow.generate_data", bool):
        return bool(values.get(_DATA) == root)
    return str(values.get(_CHECKPOINTS)).startswith(f"{root}/")


def _scheme(values: Parameters, kind: str) -> str | None:
    """Return the scheme that the fork would use, or None if the keys mean what they do in DLIO."""
    stated = checked(values, f"{OPTIONS}.uri_scheme", _Scheme, None)
    if kind == "direct_fs":
        if stated not in (None, "direct"):
            raise UsageError(f"{_TYPE} is direct_fs, but {OPTIONS}.uri_scheme is {stated}. Remove one of them.")
        return "direct"
    if kind == "s3dlio" and "://" in (root := str(values.get(_ROOT))):
        return root.partition("://")[0].lower()
    names_a_library = any(values.get(f"{section}.storage_library") for section in ("storage", OPTIONS))
    return stated or ("s3" if kind in STORAGE_TYPES or (kind == "s3" and names_a_library) else None)


def translate(values: Parameters) -> list[str]:
    """Set our keys for the storage, its root and the folders in it. Return warnings."""
    warnings = []
    kind = str(values.get(_TYPE) or "local_fs").strip().lower()
    if kind == "aistore":
        raise UsageError(f"dlio has no client of AIStore's own API. Set {_TYPE}=s3, and its S3 gateway as {_ENDPOINT}.")
    if values.get(_ENDPOINT) == "ENDPOINT_PLACEHOLDER":
        values[_ENDPOINT] = None
        warnings.append(f"{_ENDPOINT} is a placeholder, so the environment names the server.")
    if (folder := values.get("reader.data_loader_root")) is not None:
        if values.get(_DATA) not in (None, folder):
            warnings.append(f"{_DATA} has no effect: reader.data_loader_root is set.")
        values[_DATA] = folder
    scheme = _scheme(values, kind)
    if scheme and values.get(_DATA) == "":  # mlpstorage's way to name the root itself
        values[_DATA] = values.get(_ROOT) if scheme in _LOCAL_SCHEMES else "."
    direct = [key for key in (_ROOT, _DATA, _CHECKPOINTS) if str(values.get(key)).startswith(_DIRECT)]
    values |= {key: "file://" + values[key].removeprefix(_DIRECT) for key in direct}
    if scheme in _LOCAL_SCHEMES:
        values[_TYPE] = "local_fs" if kind in (*STORAGE_TYPES, "s3") else kind
        if _needs_no_root(values):
            values[_ROOT] = None
    elif scheme and kind in (*STORAGE_TYPES, "s3"):
        _in_object_store(values, scheme)
        if kind == "s3dlio" and str(values.get(_DATA)).startswith("/"):  # Even such a folder lies below the root.
            values[_DATA] = values[_DATA].lstrip("/") or "."
    elif scheme:
        warnings.append(f"{OPTIONS}.uri_scheme has no effect: {_TYPE} is {kind}.")
    if scheme == "direct" or direct:
        everything = scheme == "direct" or _ROOT in direct
        warnings += _set_direct(
            values, data=everything or _DATA in direct, checkpoints=everything or _CHECKPOINTS in direct
        )
    return warnings
