"""Finds the files that a Delta table no longer holds. They stay in its folder until it is vacuumed."""

import json
import re
from collections import defaultdict
from urllib.parse import unquote

import numpy as np

from dlio._native.columns import Ints
from dlio.errors import DlioError, damaged, gist
from dlio.extras import need
from dlio.storage.catalog import Catalog, FoundFiles

_LOG_FILE = re.compile(
    r"(?P<table>(.*/)?)_delta_log/(?P<version>\d{20})\.(json|(?P<checkpoint>checkpoint[\d.]*parquet))"
)


def _apply(catalog: Catalog, found: FoundFiles, file: int, live: set[str]) -> None:
    """Apply one commit or checkpoint to the paths that the table holds."""
    path = found.paths[file]
    with catalog.reading(found, file) as opened:
        try:
            if path.endswith(".json"):
                actions = [json.loads(line) for line in opened.read().splitlines() if line.strip()]
            else:
                checkpoint = need("pyarrow.parquet", "a Delta table").ParquetFile(opened)
                actions = checkpoint.read(["add.path"]).to_pylist()
            live -= {unquote(action["remove"]["path"]) for action in actions if action.get("remove")}
            live |= {unquote(action["add"]["path"]) for action in actions if action.get("add")}
        except DlioError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
            raise damaged(path, 0, f"as the log of a Delta table: {gist(error)}") from None


def _live_paths(catalog: Catalog, found: FoundFiles, log: list[tuple[int, bool, int]]) -> set[str]:
    """`log` has the version of each of its files, whether that is a checkpoint, and its number."""
    has_all_commits = any(version == 0 and not is_checkpoint for version, is_checkpoint, _ in log)
    start = -1 if has_all_commits else min((version for version, is_checkpoint, _ in log if is_checkpoint), default=-1)
    live: set[str] = set()
    for version, is_checkpoint, file in sorted(log):
        if version == start if is_checkpoint else version > start:
            catalog.check()
            _apply(catalog, found, file, live)
    return live


def removed_files(catalog: Catalog, found: FoundFiles, files: Ints) -> Ints:
    """Return those of `files` that lie in a Delta table, and that its log does not hold."""
    logs = defaultdict(list)
    for file, path in enumerate(found.paths):
        if "_delta_log/" in path and (match := _LOG_FILE.fullmatch(path)):
            logs[match["table"]].append((int(match["version"]), bool(match["checkpoint"]), file))
    removed = []
    for table, log in logs.items():
        live = _live_paths(catalog, found, log)
        for file, path in zip(files.tolist(), found.paths.chosen(files), strict=True):
            if path.startswith(table) and path.removeprefix(table) not in live:
                removed.append(file)
    return np.array(removed, np.int64)
