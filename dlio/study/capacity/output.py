"""Where the answer of either search is stored."""

from pathlib import Path

from dlio.atomic import write_results
from dlio.results.models.run import Outcome
from dlio.storage.file_system.folders import make_folder


def write_capacity(folder: str, result: Outcome) -> Path:
    """Write `capacity.json` beside any earlier ones, and return its path."""
    make_folder(folder)
    write_results(Path(folder), {"capacity": result.to_json()})
    return Path(folder, "capacity.json")
