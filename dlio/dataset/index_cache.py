"""The layouts of files that were indexed before, kept in the user's cache folder. Nothing is lost with it."""

import hashlib
import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dlio import formats
from dlio.dataset.trees import Stamp, Tree
from dlio.formats.base import Layout
from dlio.workload import Workload
from dlio.workload.keys.storage import on_s3

_VERSION = b"dlio index 2\n"
_KEPT = (64, 2 << 30)  # the most recently used datasets, and their bytes
_SCAN_KEYS = (
    "key",
    "sample_axis",
    "num_samples_per_file",
    "csv_header",
    "csv_delimiter",
    "csv_decimal",
    "parquet",
    "decode_images",
    "num_dset_per_record",
)


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "dlio")


class IndexCache:
    """One rank makes this before a scan. It is found again only by the same code, keys and place."""

    def __init__(self, workload: Workload, name: str, paths: Sequence[str], generated: bool, tree: Tree) -> None:
        package = Path(formats.__file__).parent
        code = [
            file.stat().st_mtime_ns
            for file in (*sorted(package.rglob("*.py")), *sorted(package.parent.glob("_native/*.so")))
        ]
        place = workload.dataset.data_folder
        self._place = place if on_s3(place) else os.path.realpath(place)
        keys = [getattr(workload.dataset, key) for key in _SCAN_KEYS]
        digest = hashlib.sha256(
            repr((self._place, workload.dataset.split, name, generated, keys, code, np.__version__)).encode()
        ).hexdigest()
        self._path = _folder() / f"{digest[:32]}.index"
        suffixes, stamp = ("", *formats.format_named(name).companions), tree.stamper(paths)
        parts = (tuple(stamp(path + suffix) for suffix in suffixes) for path in paths)
        self._stamps = [whole if whole[0] and None not in whole else None for whole in parts]

    def _read(self) -> dict[Stamp, Layout]:
        with suppress(OSError), self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.getuid() and not status.st_mode & 0o022:  # loading it runs what it says
                version, digest, body = file.read(len(_VERSION)), file.read(32), file.read()
                if (version, digest) == (_VERSION, hashlib.sha256(body).digest()):
                    with suppress(OSError):
                        os.utime(self._path)
                    entries: dict[Stamp, Layout] = pickle.loads(body)
                    return entries
        return {}

    def load(self) -> dict[int, Layout]:
        """Return the layouts of the files that have not changed, by their numbers."""
        entries = self._read()
        return {file: entries[stamp] for file, stamp in enumerate(self._stamps) if stamp in entries}

    def save(self, layouts: Mapping[int, Layout]) -> list[str]:
        """Return a warning if it cannot be done."""
        entries = {stamp: layouts[file] for file, stamp in enumerate(self._stamps) if stamp}
        if not entries or Path(os.path.realpath(self._path)).is_relative_to(self._place):
            return []
        body, draft = pickle.dumps(entries), self._path.with_suffix(f".{os.urandom(4).hex()}.index")
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines((_VERSION, hashlib.sha256(body).digest(), body))
            draft.replace(self._path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            return [f"The index is not cached in {self._path.parent} ({error.strerror}), so each run makes it again."]
        self._prune()
        return []

    def _prune(self) -> None:
        with suppress(OSError):
            kept = sorted(
                ((path.stat().st_mtime, path.stat().st_size, path) for path in _folder().glob("*.index")), reverse=True
            )
            for number, total in enumerate(np.cumsum([size for _, size, _ in kept])):
                if number >= _KEPT[0] or (number and total > _KEPT[1]):
                    kept[number][2].unlink()
