"""Replaces the names in a recording, and keeps what an imitation needs.

A name becomes its place among its folder's names. So the shape of the folders and the order of their files stay, and
no name can be found again by guessing it, as it could from a hash.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dlio.formats.split_names import SPLIT_WORDS
from dlio.traces.stored import Tables

# Any other ending may be a part of a name, as in `jane.doe`.
_EXTENSIONS = (
    "arrow|avro|bin|bmp|bz2|ckpt|csv|dcm|distcp|feather|flac|gif|gz|h5|hdf|hdf5|idx|index|jpe?g|jsonl?|keras|lance|lmdb|"
    "log|lz4|mat|md[bs]|metadata|mkv|mp[34]|msgpack|nc|ndjson|nii|np[yz]|ogg|onnx|orc|parquet|pb|pickle|pkl|png|pth?|pyc?|"
    "raw|rec|safetensors|so|sqlite|tar|tfrec|tfrecords?|tgz|tiff?|tmp|tsv|txt|wav|webp|xml|xz|ya?ml|zarr|zip|zstd?|"
    "arrows|db|err|gguf|he5|ipc|ldjson|(mmap_)?indexed_binary|model|nc4|out|parq|pq|text|zarray|zattrs|zgroup"
)
_ENDING = re.compile(rf"(\.({_EXTENSIONS}))+$", re.IGNORECASE)
# These tell training from evaluation, and both from checkpoints.
_TELLING_WORDS = (
    *SPLIT_WORDS,
    *("evaluation", "checkpoints?", "ckpt", "model", "weights", "optim(?:izer)?", "tokenizer", "vocab"),
    *("tfevents", "tfrec(?:ords?)?", "zarr"),
)
_TELLING_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(_TELLING_WORDS)})(?![a-z])", re.IGNORECASE)


def _new_name(name: str, place: int, digits: int) -> str:
    ending = _ENDING.search(name)
    stem = name[: ending.start()] if ending else name
    words = _TELLING_WORD.findall(stem)
    if words == [stem] or not stem:
        return name
    return "-".join([f"{place:0{digits}}", *words]) + name[len(stem) :]


def anonymous_paths(paths: Sequence[str]) -> list[str]:
    names_in: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        while path.strip("/"):
            path, _, name = path.rpartition("/")
            is_known = path in names_in
            names_in[path].add(name)
            if is_known:
                break
    new_paths = {"": ""}
    for folder in sorted(names_in, key=len):
        names = sorted(names_in[folder])
        digits = len(str(len(names) - 1))
        new_folder = new_paths.get(folder) or new_paths.get(f"/{folder}", "")
        for place, name in enumerate(names):
            new_paths[f"{folder}/{name}"] = f"{new_folder}/{_new_name(name, place, digits)}"
    return [new_paths.get(path) or new_paths.get(f"/{path}", "/") for path in paths]


def anonymised(tables: Tables) -> Tables:
    """Return the tables without the names of files, folders, hosts and programs."""
    account = copy.deepcopy(tables.account)
    names = dict.fromkeys([thread.host for thread in tables.threads] + [process.host for process in account.processes])
    hosts = {name: f"host-{number}" for number, name in enumerate(names)}
    for process in account.processes:
        process.host = hosts[process.host]
    account.is_anonymous = True
    account.program = "a job"
    account.static_programs = [f"program-{number}" for number in range(len(account.static_programs))]
    threads = [replace(thread, host=hosts[thread.host]) for thread in tables.threads]
    return Tables(replace(tables.files, paths=anonymous_paths(tables.files.paths)), threads, account)
