"""The configuration files in the folder: which there are, of what kind, and what they may refer to."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import yaml

from dlio.atomic import create
from dlio.compat.dli import editing
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.encoding import decode_text
from dlio.errors import UsageError
from dlio.study.sweep.config import Sweep
from dlio.units import natural
from dlio.web.folder import OUTCOME_NAME, inside, name_in, walk
from dlio.web.yaml_editing import is_blank, leaves, read_tree
from dlio.workload import Workload
from dlio.workload.files import default_names, file_beside
from dlio.workload.lookup import find, preset_names

Kind = Literal["workload", "sweep", editing.Kind]

SUFFIXES = (".yaml", ".yml", ".json", ".xml")
_LARGEST_BYTES = 1 << 20
_HEAD_BYTES = 16 << 10
_MOST_LISTED = 1000
_MOST_LAYERS = 64
_WRITTEN_BY_RUNS = re.compile(r"(summary(\.\d+)?|run|.*\.schema|trace-rank\d+)\.json")
_SWEEP_SECTIONS = {"parameters", "variables", "experiments", "extensions"}
_WORKLOAD_SECTIONS = {*Workload.declared, *DIALECT.section_aliases, "defaults", "workload"} - {"output"}


def kind_of(text: str) -> Kind | None:
    """Tell from a file's beginning what it is. It need not be free of mistakes."""
    if text.lstrip().startswith("<"):
        return editing.kind_of(text)
    is_json = text.lstrip().startswith("{")
    names = set(re.findall(r"""[{,]\s*["']?(\w+)[\w.]*["']?\s*:""" if is_json else r"(?m)^(\w+)[\w.]*\s*:", text))
    if names & {"schema", "started"}:  # a result
        return None
    if names & _SWEEP_SECTIONS or (names <= Sweep.declared.keys() and re.search(r"(?m)^workload: *[^\s#{]", text)):
        return "sweep"
    if is_json:  # Its nested names have been counted too, and many JSON files have a "model" somewhere.
        names = set(re.findall(r"\w+", text)[:1])
    return "workload" if names & _WORKLOAD_SECTIONS else None


def read_document(path: Path) -> bytes:
    if not path.is_file():
        raise UsageError(f"there is no file {path}.")
    with path.open("rb") as file:
        data = file.read(_LARGEST_BYTES + 1)
    if len(data) > _LARGEST_BYTES:
        raise UsageError(f"{path} exceeds the limit of 1 MiB.")
    return data


def list_documents(root: Path, warnings: list[str]) -> list[tuple[str, Kind]]:
    """Return the name and the kind of each, but for the copies that a sweep's runs have kept."""
    found = []
    for folder, folders, files in walk(root, warnings):
        if folder != root and "sweep.json" in files and "runs" in folders:
            folders.clear()
            continue
        for name in files:
            if name.endswith(SUFFIXES) and not OUTCOME_NAME.fullmatch(name) and not _WRITTEN_BY_RUNS.fullmatch(name):
                with suppress(OSError), (folder / name).open("rb") as file:
                    if kind := kind_of(decode_text(file.read(_HEAD_BYTES))):
                        found.append((name_in(root, folder / name), kind))
        if len(found) >= _MOST_LISTED:
            warnings.append(f"Only the nearest {len(found):,} files are listed. Serve a smaller folder.")
            break
    return sorted(found, key=lambda entry: natural(entry[0]))


def sections_of(tree: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A plan, a result or a saved configuration holds its workload below `workload`."""
    return tree["workload"] if isinstance(tree.get("workload"), Mapping) else tree


def workload_file(root: Path, name: str, depth: int = 0) -> Path:
    """Return the file of a preset or of a path, once it is certain that all of its `defaults` lie in the folder."""
    if name in preset_names():
        return find(name)
    path = inside(root, os.path.expanduser(name))
    if not path.exists():
        raise UsageError(f"there is no preset or file named {name}.")
    tree = read_tree(decode_text(read_document(path)), name, "workload")
    # The loader looks for `defaults` beside the name that it was given, even if that is a link.
    _absolute_defaults(root, root / os.path.expanduser(name), sections_of(tree), depth)
    return path


def _absolute_defaults(root: Path, place: Path, sections: Mapping[Any, Any], depth: int = 0) -> list[str]:
    if depth > _MOST_LAYERS:
        raise UsageError(f"the `defaults` of {place} go round in a circle.")
    found = []
    for name in default_names(sections.get("defaults"), place):
        beside = file_beside(place, name)
        if name == "_self_" or (name in preset_names() and not beside):
            found.append(name)
        else:
            found.append(str(workload_file(root, str(beside or name), depth + 1)))
    return found


def portable_workload(root: Path, name: str, text: str) -> dict[Any, Any]:
    """Return the sections of the workload `name`, with `defaults` that mean the same from any folder."""
    sections = dict(sections_of(read_tree(text, name, "workload")))
    if defaults := _absolute_defaults(root, root / name, sections):
        sections["defaults"] = defaults
    return sections


def _check_not_empty(name: str, text: str) -> None:
    if is_blank(text, name):
        raise UsageError(f"{name} is empty: it sets no key. Fill in a field.")


def portable_bytes(root: Path, name: str, text: str) -> bytes:
    """Return a copy of the workload `name` that a command can read from any folder."""
    _check_not_empty(name, text)
    return yaml.safe_dump(portable_workload(root, name, text), sort_keys=False).encode()


def check_saving(root: Path, name: str, new_name: str, text: str) -> None:
    """Refuse to save a workload if the file would not mean what the form shows. A broken one may be saved."""
    try:
        sections = portable_workload(root, name, text)
    except UsageError:
        return
    _check_not_empty(name, text)
    with suppress(UsageError):
        if portable_workload(root, new_name, text).get("defaults") == sections.get("defaults"):
            return
    raise UsageError(
        f"`defaults` names files beside the workload, and {new_name} would not find the same ones. "
        f"Save it under a new name beside {name}, or give their whole paths."
    )


def _named_workloads(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in leaves(value, str).items():
            yield from _named_workloads(inner, name.removesuffix(".val"))
    elif isinstance(value, list):
        for item in value:
            yield from _named_workloads(item, key)
    elif isinstance(value, str) and key.rpartition(".")[2] == "workload" and "condition." not in key:
        yield value


def check_sweep(root: Path, name: str, text: str) -> None:
    """Refuse a sweep that starts from a workload outside the folder."""
    for workload in _named_workloads(read_tree(text, name, "sweep")):
        if "$" in workload:
            raise UsageError(f"the page cannot tell whether {workload} lies in {root}. Run this sweep at the terminal.")
        workload_file(root, workload)


@contextmanager
def temporary_file(name: str, data: bytes) -> Iterator[Path]:
    """Yield a private file for a command to read. Errors inside the block speak of it as `name`."""
    with TemporaryDirectory(prefix="dlio-serve-") as folder:
        path = Path(folder, Path(name).name)
        create(path, data)
        try:
            yield path
        except UsageError as error:
            raise UsageError(str(error).replace(str(path), name)) from None
